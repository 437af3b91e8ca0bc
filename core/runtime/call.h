/* One compute call, from its checks to its last launch. Each has this form:
 *
 *     moe_call call;
 *     moe_call_begin(&call, context);
 *     ...check the arguments...
 *     while (moe_call_pass(&call))
 *         ...lower them to kernels...
 *     return call.status;
 *
 * The lowering runs first as a rehearsal, which asks the driver about each kernel and counts the
 * workspace, and then for real. So the size that a caller is told cannot drift from the size that
 * is used, and a refusal comes before any launch. The first failure sticks: everything after it
 * does nothing, so neither checks nor lowerings test each step. */
#ifndef MOE_CORE_RUNTIME_CALL_H
#define MOE_CORE_RUNTIME_CALL_H

#include "core/runtime/device.h"
#include "core/runtime/error.h"
#include "core/runtime/tensor.h"

#include <moe/driver.h>

enum { MOE_MOST_OPERANDS = 96, MOE_FULL_NAME_BYTES = 96 };

/* More than any machine has, and small enough that a few such sizes add without overflow. */
#define MOE_MOST_BYTES (INT64_C(1) << 56)

/* The structs that an operand lies in, as in "experts" and "down"; either may be null. */
typedef struct moe_scope {
    const char *outer;
    const char *inner;
} moe_scope;

typedef struct moe_operand {
    moe_scope scope;
    const char *name;
    moe_tensor tensor;
    bool is_output;
} moe_operand;

typedef struct moe_call {
    moe_context context;
    moe_status status;
    moe_scope scope; /* of the operands being checked */
    int passes;
    bool rehearsing;
    int64_t top; /* of the workspace's stack: set it back to release what was taken since */
    int64_t peak;
    bool may_save; /* a forward call that takes `saved` */
    bool saving;   /* moe_take_saved draws on `saved`, not on the workspace */
    moe_buffer saved;
    int64_t saved_top;
    int operand_count;
    moe_operand operands[MOE_MOST_OPERANDS];
} moe_call;

static inline void moe_raise_to(int64_t *size, int64_t needed)
{
    if (*size < needed)
        *size = needed;
}

/* ---- call.c ---------------------------------------------------------------------------------- */

void moe_call_begin(moe_call *call, const moe_context *context);

/* An operand's name after those of its structs, as in "experts.down.weight". */
const char *moe_full_name(char text[MOE_FULL_NAME_BYTES], moe_scope scope, const char *name);

/* Refuses the call, unless it has failed already. The text starts with the operand's full name. */
void moe_refuse(moe_call *call, moe_status status, const char *name, const char *format, ...)
    MOE_PRINTF(4, 5);

/* Notes a checked tensor, whose address and overlaps the call checks before it launches. */
void moe_call_add_operand(moe_call *call, const char *name, const moe_tensor *tensor,
                          bool is_output);

/* Names the `saved` buffer, which forward may write and backward must read. */
void moe_call_use_saved(moe_call *call, moe_buffer saved, bool is_forward);

/* ---- passes.c -------------------------------------------------------------------------------- */

/* Whether to run the lowering, or run it again. */
bool moe_call_pass(moe_call *call);

/* ---- workspace.c ----------------------------------------------------------------------------- */

moe_buffer moe_take_bytes(moe_call *call, int64_t bytes);

/* A dense matrix from the workspace. */
moe_tensor moe_take(moe_call *call, moe_dtype dtype, int64_t rows, int64_t columns);

/* A dense matrix that backward needs. Both directions must take the same ones in the same order. */
moe_tensor moe_take_saved(moe_call *call, moe_dtype dtype, int64_t rows, int64_t columns);

/* ---- launch.c -------------------------------------------------------------------------------- */

/* Whether the driver runs this descriptor. */
bool moe_call_accepts(moe_call *call, moe_op op, moe_desc *desc);

/* Enqueues a kernel. `step` is its name in logs and errors. If the driver lacks or declines any but
 * a GEMM, the CPU runs it through copies. */
void moe_call_launch(moe_call *call, const char *step, moe_op op, moe_desc *desc);

#endif
