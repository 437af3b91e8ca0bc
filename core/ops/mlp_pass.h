/* A checked MLP, and one pass through it: what mlp.c hands to the lowerings under it. */
#ifndef MOE_CORE_OPS_MLP_PASS_H
#define MOE_CORE_OPS_MLP_PASS_H

#include <moe/driver.h>

#include <stdbool.h>

typedef struct moe_mlp_checked {
    moe_projection gate_up;
    moe_projection up; /* all zeros unless the two are apart */
    moe_projection down;
    moe_act act;
    bool is_stacked;
    int32_t experts;
    int64_t width;   /* I */
    int64_t z_width; /* I or 2I */
} moe_mlp_checked;

static inline bool moe_mlp_has_adapters(const moe_mlp_checked *mlp)
{
    return mlp->gate_up.lora_a.dtype || mlp->up.lora_a.dtype || mlp->down.lora_a.dtype;
}

/* What forward and backward must agree on. */
typedef struct moe_mlp_pass {
    const moe_mlp_checked *mlp;
    moe_row_map map;
    moe_tensor x;
    moe_tensor in_scale;  /* optional [T,k]: multiplies a row's input */
    moe_tensor out_scale; /* optional [T,k]: multiplies a row's output */
    moe_tensor z;         /* absent for inference, and where backward starts from d_z */
    moe_tensor d_z;       /* optional: the caller's, in place of one on the workspace */
} moe_mlp_pass;

#endif
