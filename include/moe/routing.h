/* Choosing experts, balancing them, and moving tokens to their rows and back. Part of moe.h. */
#ifndef MOE_ROUTING_H
#define MOE_ROUTING_H

#include "device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Routing --------------------------------------------------------------------------------- */

typedef int32_t moe_score;
enum {
    MOE_SCORE_SOFTMAX = 0,
    MOE_SCORE_SIGMOID = 1,
    MOE_SCORE_SQRT_SOFTPLUS = 2,
    MOE_SCORE_IDENTITY = 3
};

typedef int32_t moe_weighting;
enum { MOE_WEIGHTS_RENORMALIZED = 0, MOE_WEIGHTS_AS_SCORED = 1 };

typedef int32_t moe_order;
enum { MOE_ORDER_SCORE = 0, MOE_ORDER_ID = 1 };

typedef int32_t moe_group_score;
enum { MOE_GROUP_TOP2 = 0, MOE_GROUP_MAX = 1 };

typedef struct moe_routing {
    uint64_t size;
    int32_t top_k; /* at most min(E, 1024), unless ids are given */
    moe_score score;
    moe_weighting weighting;
    moe_order order;
    int32_t groups;      /* equal runs of experts; default 1 */
    int32_t keep_groups; /* how many of them may supply choices; default 1 */
    moe_group_score group_score;
    int32_t reserved;
    double scale;         /* multiplies the weights; not zero; default 1 */
    moe_tensor bias;      /* optional dense fp32 [E]: sways the choice, never the weight */
    moe_tensor given_ids; /* optional [T,k]: take these choices; an id outside [0,E) is absent */
} moe_routing;

typedef struct moe_route_args {
    uint64_t size;
    const moe_routing *routing;
    moe_tensor logits;      /* [T,E] */
    moe_tensor live_tokens; /* optional int32 [1]: later tokens are never read */
    moe_tensor ids;         /* out [T,k], int32 or int64, -1 if absent; backward reads it */
    moe_tensor weights;     /* out [T,k], fp32 or the logits' type; backward ignores it */
} moe_route_args;

typedef struct moe_route_grads {
    uint64_t size;
    moe_tensor d_weights; /* [T,k] */
    moe_tensor d_logits;  /* out [T,E] */
} moe_route_grads;

MOE_API moe_status moe_route_forward(const moe_context *context, const moe_route_args *args);
MOE_API moe_status moe_route_backward(const moe_context *context, const moe_route_args *args,
                                      const moe_route_grads *grads);

/* ---- Load balancing -------------------------------------------------------------------------- */

typedef struct moe_losses_args {
    uint64_t size;
    int32_t top_k; /* for the balance loss */
    moe_score score;
    moe_tensor logits;       /* [T,E] */
    moe_tensor counts;       /* int32 [E], before any dropping; for the balance loss */
    moe_tensor live_tokens;  /* optional int32 [1] */
    moe_tensor balance_loss; /* optional out [1], fp32 (fp64 for fp64); backward ignores it */
    moe_tensor z_loss;       /* optional out [1], likewise */
} moe_losses_args;

typedef struct moe_losses_grads {
    uint64_t size;
    moe_tensor d_balance_loss; /* optional [1] */
    moe_tensor d_z_loss;       /* optional [1] */
    moe_tensor d_logits;       /* out [T,E] */
} moe_losses_grads;

MOE_API moe_status moe_losses_forward(const moe_context *context, const moe_losses_args *args);
MOE_API moe_status moe_losses_backward(const moe_context *context, const moe_losses_args *args,
                                       const moe_losses_grads *grads);

typedef struct moe_bias_args {
    uint64_t size;
    double rate;
    moe_tensor counts; /* int32 or int64 [E] */
    moe_tensor bias;   /* fp32 [E], updated: bias += rate * sign(mean(counts) - counts) */
} moe_bias_args;

MOE_API moe_status moe_bias_update(const moe_context *context, const moe_bias_args *args);

/* ---- The plan -------------------------------------------------------------------------------- */

/* The stable sort of slots by expert, as dense int32 arrays. A call needs only the arrays that it
 * uses, so a GEMM from rows to rows takes a plan of nothing but your own offsets. Arrays that are
 * not such a sort give unspecified values, but never an access out of bounds. */
typedef struct moe_plan {
    uint64_t size;
    int32_t padded; /* expert e's rows start at e*C, and row_to_slot is [E*C]; not for GEMMs */
    int32_t reserved;
    moe_tensor counts;      /* [E]; optional */
    moe_tensor offsets;     /* [E+1]: the exclusive running sum of counts */
    moe_tensor row_to_slot; /* [T*k]; -1 where there is no row */
    moe_tensor slot_to_row; /* [T,k]; -1 for an absent or dropped slot */
} moe_plan;

/* Which slots an over-full expert keeps. */
typedef int32_t moe_keep;
enum { MOE_KEEP_LOWEST_SLOT = 0, MOE_KEEP_FIRST_CHOICES = 1, MOE_KEEP_LARGEST_WEIGHT = 2 };

typedef struct moe_capacity {
    uint64_t size;
    int32_t rows; /* C, at least 1 */
    moe_keep keep;
    moe_tensor dropped; /* optional out, int32 [1]: how many slots were dropped */
} moe_capacity;

typedef struct moe_plan_args {
    uint64_t size;
    const moe_plan *plan;         /* out; its offsets give E, at most 65535 */
    const moe_capacity *capacity; /* optional; by default nothing is dropped */
    moe_tensor ids;               /* [T,k], int32 or int64; an id outside [0,E) is absent */
    moe_tensor weights;           /* [T,k], for MOE_KEEP_LARGEST_WEIGHT */
    moe_tensor expert_map;        /* optional int32 [ids' range]: id -> expert, or -1 */
    moe_tensor live_tokens;       /* optional int32 [1] */
} moe_plan_args;

MOE_API moe_status moe_plan_build(const moe_context *context, const moe_plan_args *args);

/* ---- Dispatch and combine -------------------------------------------------------------------- */

typedef struct moe_dispatch_args {
    uint64_t size;
    const moe_plan *plan; /* row_to_slot [R] and slot_to_row */
    moe_tensor x;         /* [T,H]; backward ignores it */
    moe_tensor rows;      /* out [R,H]: each row's token, or zeros; backward ignores it */
} moe_dispatch_args;

typedef struct moe_dispatch_grads {
    uint64_t size;
    moe_tensor d_rows; /* [R,H] */
    moe_tensor d_x;    /* out [T,H] */
} moe_dispatch_grads;

MOE_API moe_status moe_dispatch_forward(const moe_context *context, const moe_dispatch_args *args);
MOE_API moe_status moe_dispatch_backward(const moe_context *context, const moe_dispatch_args *args,
                                         const moe_dispatch_grads *grads);

/* y[t] = sum over j of weights[t,j] * rows[index[t,j]]. A slot whose index is outside [0,R) or
 * whose weight is zero is skipped. */
typedef struct moe_combine_args {
    uint64_t size;
    int32_t distinct; /* a promise that no two unskipped slots name one row: a faster backward */
    int32_t reserved;
    moe_tensor rows;    /* [R,H] */
    moe_tensor index;   /* [T,k], int32 or int64 */
    moe_tensor weights; /* optional [T,k]; default ones */
    moe_tensor y;       /* out [T,H]; backward ignores it */
} moe_combine_args;

typedef struct moe_combine_grads {
    uint64_t size;
    moe_tensor d_y;       /* [T,H] */
    moe_tensor d_rows;    /* optional out [R,H] */
    moe_tensor d_weights; /* optional out [T,k] */
} moe_combine_grads;

MOE_API moe_status moe_combine_forward(const moe_context *context, const moe_combine_args *args);
MOE_API moe_status moe_combine_backward(const moe_context *context, const moe_combine_args *args,
                                        const moe_combine_grads *grads);

#ifdef __cplusplus
}
#endif
#endif
