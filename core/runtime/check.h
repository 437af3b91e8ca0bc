/* Checks of a call's arguments. Each refuses the call with the operand's name, what was expected
 * and what came, and does nothing once the call has failed. */
#ifndef MOE_CORE_RUNTIME_CHECK_H
#define MOE_CORE_RUNTIME_CHECK_H

#include "core/runtime/call.h"
#include "core/runtime/text.h"

#define MOE_MOST_EXPERTS 65535

/* Sets of dtypes. */
enum {
    MOE_HALVES = 1 << MOE_F16 | 1 << MOE_BF16,
    MOE_FLOATS = MOE_HALVES | 1 << MOE_F32 | 1 << MOE_F64,
    MOE_INT32 = 1 << MOE_I32,
    MOE_INTEGERS = MOE_INT32 | 1 << MOE_I64
};

static inline unsigned moe_only(moe_dtype dtype)
{
    return dtype >= MOE_F32 && dtype <= MOE_U8 ? 1U << dtype : 0;
}

/* The types that small operands, such as routing weights, may have beside vectors of `dtype`. */
static inline unsigned moe_any_float(moe_dtype dtype)
{
    return MOE_HALVES | 1U << MOE_F32 | moe_only(dtype);
}

/* How an operand is used. */
enum {
    MOE_IN = 0,
    MOE_OUT = 1,
    MOE_OPTIONAL = 2,
    MOE_VECTORS = 4, /* it needs a unit inner stride */
    MOE_DENSE = 8    /* it may have no gaps */
};

typedef struct moe_shape {
    int rank;
    int64_t length[3];
} moe_shape;

static inline moe_shape moe_list(int64_t a)
{
    return (moe_shape){1, {a}};
}

static inline moe_shape moe_matrix(int64_t a, int64_t b)
{
    return (moe_shape){2, {a, b}};
}

static inline moe_shape moe_stack(int64_t a, int64_t b, int64_t c)
{
    return (moe_shape){3, {a, b, c}};
}

/* Checks `tensor`, and tidies the strides that a length of one leaves free. A tensor that is absent
 * or refused comes out all zeros, so later checks may read its shape. */
void moe_check_tensor(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                      unsigned dtypes, moe_shape shape);

/* In place of a number of experts: the tensor has no such dimension. */
enum { MOE_UNSTACKED = 0 };

/* Checks a parameter or its gradient against a shape whose first length may be MOE_UNSTACKED. It
 * comes out with that dimension either way. */
void moe_check_parameter(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                         unsigned dtypes, moe_shape shape);

/* Checks an [T,k] operand that defines the slots. */
void moe_check_slots(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                     unsigned dtypes, int64_t tokens);

void moe_check_live_tokens(moe_call *call, moe_tensor *live_tokens);

void moe_check_range(moe_call *call, const char *name, int64_t value, int64_t least, int64_t most);

/* Checks the number of experts, which the operand `name` set. */
void moe_check_expert_count(moe_call *call, const char *name, int64_t experts);

/* Copies a growable struct into `own`, and says whether it was given. */
bool moe_check_struct(moe_call *call, const char *name, unsigned use, void *own, size_t own_size,
                      const void *given);

#endif
