/* Random projections and MLPs with their gradients, for the GEMM, experts and layer cases. */
#ifndef MOE_TESTS_PARAMETERS_H
#define MOE_TESTS_PARAMETERS_H

#include "harness.h"

/* Only the CPU must take 16-bit or quantised weights beside fp32. */
bool check_is_cpu(check *c);

typedef enum bias_kind { NO_BIAS, BIAS, FP32_BIAS } bias_kind;

typedef struct parameter_options {
    layout layout; /* COLUMNS is [E,in,out] */
    bias_kind bias;
    moe_dtype dtype; /* default: the case's. Any other may be declined, but for the CPU. */
    bool fp32_grads;
    bool accumulate;
    bool other_grad_layout;
    moe_format format; /* of a quantised weight; `layout` is then its scales' */
    moe_dtype scales;  /* if not the format's usual type */
    bool zero_points;
    bool as_bytes;      /* the weight is MOE_U8, though its codes have a type */
    int32_t block[2];   /* if not the default */
    int32_t rank;       /* of an adapter */
    bool dense_adapter; /* as large as the weight, so that its products are not exact */
    uint8_t every_byte; /* if set, the codes are all this, and not random */
} parameter_options;

/* What a case does beyond one forward and one backward. */
enum {
    INFERENCE = 1,    /* also runs without `saved`, for the same bits */
    EACH_ALONE = 2,   /* also asks for each gradient alone */
    INVARIANT = 4,    /* MOE_BATCH_INVARIANT: also runs parts of the batch, for the same bits */
    FORWARD_ONLY = 8, /* runs without `saved`, and no backward */
    SAMPLED = 16,     /* checks a few tokens and a few hidden units */
    ALLOW_FP8 = 32,   /* MOE_ALLOW_FP8, in a case that is FORWARD_ONLY */
    ALLOW_INT8 = 64,  /* MOE_ALLOW_INT8, likewise */
    IN_STAGES = 128   /* also makes backward as several calls, for the same bits */
};

/* Hands out gradients by number, so that a case can ask for all of them or for each alone. */
typedef struct gradient_picker {
    int only;    /* or ALL_GRADIENTS */
    int offered; /* so far in this round */
} gradient_picker;

enum { ALL_GRADIENTS = -1 };

/* Starts the next round: all gradients, and then under EACH_ALONE one round for each. */
bool next_gradients(check *c, gradient_picker *picker, unsigned extras);
bool pick_gradient(gradient_picker *picker);

typedef struct projection {
    parameter_options options;
    operand weight;
    operand bias;
    operand d_weight;
    operand d_bias;
    operand lora_a, lora_b, d_lora_a, d_lora_b;
    moe_tensor plain;       /* on the host: the weight, decoded */
    ref_projection initial; /* what the gradients accumulate onto */
    moe_tensor initial_lora_a, initial_lora_b;
    moe_projection call;
    moe_projection_grads call_grads;
} projection;

/* `shape` is [E,out,in], or [out,in]. For inputs in [-2,2], outputs have about this deviation.
 * Values are multiples of `step` unless that is zero. */
projection projection_new(check *c, const char *name, parameter_options options, extent shape,
                          double deviation, double step);
/* Fills in a quantised weight and all that scales it. `host` has the weight as bytes. */
void draw_quantised(check *c, const char *name, parameter_options options, extent shape,
                    double amplitude, moe_projection *device, moe_projection *host);
/* The bound of a projection's output before it is rounded. Dequantising may round a weight to the
 * case's type, and an adapter's products are of that type. */
double product_bound(const check *c, parameter_options options);
/* Whether 16-bit types hold every value that it draws. */
bool has_exact_values(const check *c, parameter_options options);
/* What a value takes with the format's usual blocks, its share of a scale included. */
double quantised_value_bytes(moe_format format);
/* In a tensor of bytes, whose leading dimensions count as one. */
uint8_t *byte_at(moe_tensor host, int64_t line, int64_t column);
/* Makes fresh outputs for the gradients picked. Null if there are none. */
const moe_projection_grads *projection_ask(check *c, projection *p, gradient_picker *picker);
ref_projection projection_view(const projection *p);
void projection_expect(check *c, const projection *p, ref_projection_grads want, double bound);

typedef struct mlp_options {
    parameter_options parameters;
    moe_activation activation; /* its size is filled in */
    bool two_tensors;
    moe_format up_format, down_format; /* if they differ from that of `parameters` */
    bool bare_gate;                    /* gate_up has no adapter, though the others have */
} mlp_options;

typedef struct mlp {
    mlp_options options;
    projection gate_up;
    projection up;
    projection down;
    moe_mlp call;
    moe_mlp_grads call_grads;
    double slack, bound; /* see ref_mlp */
} mlp;

/* No experts means no E dimension. */
mlp *mlp_new(check *c, bool shared, mlp_options options, int64_t experts, int64_t hidden,
             int64_t width);
const moe_mlp_grads *mlp_ask(check *c, mlp *m, gradient_picker *picker);
/* A unit's gradients depend on no other unit, so a large case checks only a few of them. */
ref_mlp mlp_view(const mlp *m, bool few_units);
void mlp_expect(check *c, const mlp *m, const ref_projection_grads *want, bool few_units);

/* x. Unless the case is dense, it lies on a grid that keeps z exact in fp32. */
operand tokens_new(check *c, int64_t tokens, int64_t hidden);
/* The live tokens' rows, or a few of them, evenly spread and with the last. */
ref_matrix load_tokens(moe_tensor host, int64_t live, bool few);
/* These do nothing for an absent operand. The second is for the routing weights' gradient. */
void expect_tokens(check *c, operand got, ref_matrix want, bool few);
void expect_slots(check *c, operand got, ref_matrix want, bool few);

#endif
