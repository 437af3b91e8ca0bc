/* The grouped GEMM, the activations, the experts and the whole layer. Part of moe.h. */
#ifndef MOE_EXPERTS_H
#define MOE_EXPERTS_H

#include "formats.h"
#include "routing.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Grouped GEMMs --------------------------------------------------------------------------- */

/* out = weight * in + lora_b * (lora_a * in) + bias, for each expert. The router and the shared
 * expert have no E dimension. Parameters and an adapter's two products have the activations' type,
 * though the CPU also takes 16-bit parameters beside fp32.
 *
 * Where a 16-bit weight would do, a quantised one will too: see moe_format. It has no gradient. It
 * is either [E,out,in] codes, with a unit inner stride, or the bytes that hold them, as MOE_U8
 * [E,out,bytes]. Where the format leaves the blocks of scales free, edge ones may be partial. */
typedef struct moe_projection {
    uint64_t size;
    moe_tensor weight; /* [E,out,in] */
    moe_tensor bias;   /* optional [E,out]; may also be fp32 */
    moe_tensor scales; /* of a quantised weight: [E, out / block_out, in / block_in], rounded up */
    int32_t block_out;
    int32_t block_in;  /* a multiple of 32, unless the format fixes it */
    moe_tensor lora_a; /* optional [E,r,in]: a low-rank adapter */
    moe_tensor lora_b; /* [E,out,r], with any factor such as alpha / r already in it */
    moe_format format;
    int32_t reserved;
    moe_tensor zero_points;  /* MOE_U8, shaped as `scales`, if the format takes them */
    moe_tensor tensor_scale; /* fp32 [E], or [1], if the format has one: multiplies the scales */
} moe_projection;

typedef struct moe_projection_grads {
    uint64_t size;
    int32_t accumulate; /* add to what is there */
    int32_t reserved;
    moe_tensor d_weight; /* optional out, in the weight's type or fp32 */
    moe_tensor d_bias;   /* optional out, likewise, as are the next two */
    moe_tensor d_lora_a;
    moe_tensor d_lora_b;
} moe_projection_grads;

/* Where the vector for row r, holding slot s, lies in an operand. */
typedef int32_t moe_place;
enum {
    MOE_AT_ROW = 0,  /* at r */
    MOE_AT_SLOT = 1, /* at s */
    MOE_AT_TOKEN = 2 /* at s / k; inputs only */
};

/* For each row of expert e: out = weights[s] * (weight[e] * in + bias[e]). The places of absent
 * slots and of rows past the last come out as zeros. Backward runs the two GEMMs that give the
 * input's gradient and the weight's. */
typedef struct moe_gemm_args {
    uint64_t size;
    const moe_plan *plan; /* NULL: one dense group, and a projection with no E dimension */
    const moe_projection *projection;
    moe_place in_at;
    moe_place out_at;
    moe_tensor in;      /* [rows, slots or tokens, in] */
    moe_tensor weights; /* optional [T,k] */
    moe_tensor out;     /* out [rows or slots, out], in's type or fp32; backward ignores it */
} moe_gemm_args;

typedef struct moe_gemm_grads {
    uint64_t size;
    const moe_projection_grads *projection; /* optional */
    moe_tensor d_out;                       /* shaped as out, in in's type */
    moe_tensor d_in;                        /* optional out */
    moe_tensor d_weights;                   /* optional out [T,k] */
} moe_gemm_grads;

MOE_API moe_status moe_gemm_forward(const moe_context *context, const moe_gemm_args *args);
MOE_API moe_status moe_gemm_backward(const moe_context *context, const moe_gemm_args *args,
                                     const moe_gemm_grads *grads);

/* ---- Activations ----------------------------------------------------------------------------- */

typedef int32_t moe_function;
enum {
    MOE_SILU = 0, /* g * sigmoid(alpha * g) */
    MOE_GELU = 1,
    MOE_GELU_TANH = 2,
    MOE_RELU = 3,
    MOE_RELU_SQUARED = 4
};

/* Where gate and up lie in z. The gate comes first. */
typedef int32_t moe_gating;
enum { MOE_GATE_HALVES = 0, MOE_GATE_INTERLEAVED = 1, MOE_GATE_NONE = 2 };

/* Gated: f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Ungated: f(z).
 * A null pointer to this struct means SwiGLU. */
typedef struct moe_activation {
    uint64_t size;
    moe_function function;
    moe_gating gating;
    double alpha;     /* MOE_SILU only; positive; default 1 */
    double limit;     /* gated only; positive; default none */
    double up_offset; /* gated only */
} moe_activation;

static inline moe_activation moe_activation_gpt_oss(void)
{
    const moe_activation activation = {
        sizeof(moe_activation), MOE_SILU, MOE_GATE_INTERLEAVED, 1.702, 7.0, 1.0};
    return activation;
}

typedef struct moe_activation_args {
    uint64_t size;
    const moe_activation *activation;
    moe_tensor z; /* [R,2I], or [R,I] if ungated */
    moe_tensor a; /* out [R,I]; backward ignores it */
} moe_activation_args;

typedef struct moe_activation_grads {
    uint64_t size;
    moe_tensor d_a; /* [R,I] */
    moe_tensor d_z; /* out, shaped as z */
} moe_activation_grads;

MOE_API moe_status moe_activation_forward(const moe_context *context,
                                          const moe_activation_args *args);
MOE_API moe_status moe_activation_backward(const moe_context *context,
                                           const moe_activation_args *args,
                                           const moe_activation_grads *grads);

/* ---- Experts --------------------------------------------------------------------------------- */

/* down(activation(gate_up(x))): a stack of experts, or the shared expert. */
typedef struct moe_mlp {
    uint64_t size;
    const moe_projection *gate_up; /* [E,2I,H]; [E,I,H] if ungated or if `up` is given */
    const moe_projection *up;      /* optional [E,I,H], for checkpoints that keep it apart */
    const moe_projection *down;    /* [E,H,I] */
    const moe_activation *activation;
} moe_mlp;

typedef struct moe_mlp_grads {
    uint64_t size;
    const moe_projection_grads *gate_up; /* each is optional */
    const moe_projection_grads *up;
    const moe_projection_grads *down;
} moe_mlp_grads;

typedef struct moe_experts_args {
    uint64_t size;
    const moe_mlp *experts;
    const moe_capacity *capacity; /* optional; by default nothing is dropped */
    int32_t weight_on_input;      /* weight the experts' input, not their output (Llama-4) */
    int32_t reserved;
    moe_tensor x;           /* [T,H] */
    moe_tensor ids;         /* [T,k], int32 or int64; an id outside [0,E) is absent */
    moe_tensor weights;     /* [T,k], in x's type, fp32 or 16-bit */
    moe_tensor expert_map;  /* optional int32 [ids' range]: id -> expert, or -1 */
    moe_tensor live_tokens; /* optional int32 [1]: later tokens are never read, and give zeros */
    moe_tensor y;           /* out [T,H]; backward ignores it */
    moe_buffer saved;       /* forward writes it and backward reads it; absent for inference */
} moe_experts_args;

/* To lower its peak memory, backward may be made in several calls. The first has d_y, and writes
 * d_z. A later one has no d_y, reads d_z, and can give d_x and the gradients of gate_up and up.
 * It does not read the last d_z's worth of bytes of `saved`, so a copy of the rest will do. */
typedef struct moe_experts_grads {
    uint64_t size;
    const moe_mlp_grads *experts; /* optional */
    moe_tensor d_y;               /* [T,H] */
    moe_tensor d_x;               /* optional out [T,H] */
    moe_tensor d_weights;         /* optional out [T,k] */
    moe_tensor d_z;               /* optional [T*k,2I], or [T*k,I] if ungated, in x's type */
} moe_experts_grads;

MOE_API moe_status moe_experts_forward(const moe_context *context, const moe_experts_args *args);
MOE_API moe_status moe_experts_backward(const moe_context *context, const moe_experts_args *args,
                                        const moe_experts_grads *grads);

/* ---- The layer: router, routing, experts and shared expert ----------------------------------- */

/* Backward ignores the outputs. Logits and weights are fp32, or fp64 for fp64. */
typedef struct moe_layer_args {
    uint64_t size;
    const moe_projection *router; /* [E,H]; like shared_gate, not quantised or adapted */
    const moe_routing *routing;
    const moe_mlp *experts;
    const moe_mlp *shared;             /* optional, with no E dimension and its own I */
    const moe_projection *shared_gate; /* optional [1,H]: the shared expert's sigmoid gate */
    const moe_capacity *capacity;      /* optional */
    int32_t weight_on_input;
    int32_t reserved;
    moe_tensor x;           /* [T,H] */
    moe_tensor live_tokens; /* optional int32 [1] */
    moe_tensor y;           /* out [T,H] */
    moe_tensor logits;      /* optional out [T,E] */
    moe_tensor ids;         /* optional out [T,k], int32 or int64 */
    moe_tensor weights;     /* optional out [T,k] */
    moe_tensor counts;      /* optional out, int32 [E], before any dropping: for the losses */
    moe_buffer saved;       /* forward writes it and backward reads it; absent for inference */
} moe_layer_args;

typedef struct moe_layer_grads {
    uint64_t size;
    const moe_projection_grads *router; /* each is optional */
    const moe_mlp_grads *experts;
    const moe_mlp_grads *shared;
    const moe_projection_grads *shared_gate;
    moe_tensor d_y;      /* [T,H] */
    moe_tensor d_logits; /* optional [T,E]: a further gradient of the logits, from the losses */
    moe_tensor d_x;      /* optional out [T,H] */
    moe_tensor d_z;      /* optional: as in moe_experts_grads, but a later call gives no d_x */
} moe_layer_grads;

MOE_API moe_status moe_layer_forward(const moe_context *context, const moe_layer_args *args);
MOE_API moe_status moe_layer_backward(const moe_context *context, const moe_layer_args *args,
                                      const moe_layer_grads *grads);

#ifdef __cplusplus
}
#endif
#endif
