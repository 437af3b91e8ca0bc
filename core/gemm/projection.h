/* A projection, wherever it is used: its checks, its GEMMs, and its parameters' gradients. Once
 * checked, it has an expert dimension even if it came without. */
#ifndef MOE_CORE_GEMM_PROJECTION_H
#define MOE_CORE_GEMM_PROJECTION_H

#include "core/runtime/check.h"

/* `dtype` is the activations'; `shape` is [E,out,in]. One that is not given comes out all zeros. */
moe_projection moe_check_projection(moe_call *call, const char *name, const moe_projection *given,
                                    unsigned use, moe_dtype dtype, moe_shape shape);

moe_projection_grads moe_check_projection_grads(moe_call *call, const char *name,
                                                const moe_projection_grads *given,
                                                const moe_projection *projection, bool is_stacked);

/* Whether a gradient is wanted that is made from the projection's input. */
static inline bool moe_projection_needs_in(const moe_projection_grads *grads)
{
    return moe_present(&grads->d_weight) || moe_present(&grads->d_lora_a) ||
           moe_present(&grads->d_lora_b);
}

static inline bool moe_projection_learns(const moe_projection_grads *grads)
{
    return moe_projection_needs_in(grads) || moe_present(&grads->d_bias);
}

/* The projection from some of its inputs. `first` starts a block of scales. */
moe_projection moe_projection_inputs(moe_projection whole, int64_t first, int64_t count);

/* `desc` with the weights and biases of a projection. `second` is optional, and if it has a weight
 * its outputs follow those of `first`. */
moe_row_gemm_desc moe_projection_gemm(moe_row_gemm_desc desc, const moe_projection *first,
                                      const moe_projection *second);

/* Runs that GEMM, which may have no addend, and the adapters. */
void moe_project(moe_call *call, const char *step, moe_row_gemm_desc desc,
                 const moe_projection *first, const moe_projection *second);

/* The same way back, from the outputs' gradient in `desc.in`. `d_lows` is optional, and has
 * moe_projection_d_low of each projection. */
void moe_project_back(moe_call *call, const char *step, moe_row_gemm_desc desc,
                      const moe_projection *first, const moe_projection *second,
                      const moe_tensor *d_lows);

/* One pass through a projection, seen from behind. */
typedef struct moe_projection_pass {
    moe_row_map map;
    moe_place d_out_at;
    moe_place in_at;
    moe_tensor d_out;
    moe_tensor scaled_in; /* the input, already times its scale; see moe_projection_needs_in */
    moe_tensor scale;     /* optional: what multiplied the output */
    moe_tensor factors;   /* optional: the part of `scale` that scaled_in lacks */
    moe_tensor d_low;     /* optional: moe_projection_d_low, if it has been made already */
} moe_projection_pass;

/* Returns d_out brought down to the adapter's rank, on the workspace, or nothing if there is no
 * adapter. The gradients of the input and of lora_a are both made from it. */
moe_tensor moe_projection_d_low(moe_call *call, const moe_projection *projection,
                                const moe_projection_pass *pass);

/* Returns what the input must be multiplied by to give scaled_in. That is the pass's scale, unless
 * the product could leave fp16's range: then it is the normalized scale, and `factors` is set. */
moe_tensor moe_projection_in_scale(moe_call *call, moe_projection_pass *pass);

/* `steps` names the two kernels: the weight's and the bias's. */
void moe_projection_backward(moe_call *call, const char *const steps[2],
                             const moe_projection *projection, const moe_projection_pass *pass,
                             const moe_projection_grads *grads);

/* d_scale = <d_out, bias> + partial, where `partial` is the weight's share of that gradient. */
void moe_projection_add_bias_dot(moe_call *call, const moe_projection_pass *pass, moe_tensor bias,
                                 moe_tensor partial, moe_tensor d_scale);

#endif
