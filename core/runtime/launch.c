/* Offering a descriptor to the driver, and running it there or on the CPU. */
#include "core/runtime/call.h"
#include "core/runtime/slots.h"
#include "core/runtime/staging.h"
#include "core/runtime/text.h"

#include <stdio.h>

static bool ask(moe_call *call, moe_op op, moe_desc *desc, moe_answer *answer)
{
    const moe_device *device = call->context.device;
    desc->flags = call->context.flags | (desc->flags & MOE_SETTLED);
    *answer = (moe_answer){0};
    return call->status == MOE_OK && moe_op_filled(&device->driver, op) &&
           device->driver.query(device->state, op, desc, answer);
}

bool moe_call_accepts(moe_call *call, moe_op op, moe_desc *desc)
{
    moe_answer answer;
    return ask(call, op, desc, &answer);
}

static void refuse_gemm(moe_call *call, const char *step, const moe_tensor *left,
                        const moe_tensor *right, const moe_tensor *out)
{
    char text[3][MOE_TEXT_BYTES];
    moe_refuse(call, MOE_ERROR_UNSUPPORTED, step,
               "%s has no kernel for these types and shapes: %s times %s, giving %s",
               call->context.device->info.backend, moe_tensor_text(text[0], left),
               moe_tensor_text(text[1], right), moe_tensor_text(text[2], out));
}

/* Whether the CPU runs what the driver has declined. If not, the call is refused. */
static bool falls_back(moe_call *call, const char *step, moe_op op, const moe_desc *desc)
{
    const moe_row_gemm_desc *rows = (const moe_row_gemm_desc *)desc;
    const moe_reduce_gemm_desc *sums = (const moe_reduce_gemm_desc *)desc;
    if (op == MOE_OP_ROW_GEMM)
        refuse_gemm(call, step, &rows->in, &rows->weight, &rows->out);
    else if (op == MOE_OP_REDUCE_GEMM)
        refuse_gemm(call, step, &sums->left, &sums->right, &sums->out);
    else if (!call->context.device->host)
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, step, "the CPU driver declined it");
    return call->status == MOE_OK;
}

void moe_call_launch(moe_call *call, const char *step, moe_op op, moe_desc *desc)
{
    const moe_context *context = &call->context;
    const moe_device *device = context->device;
    moe_answer answer;
    const bool is_taken = ask(call, op, desc, &answer);
    if (!is_taken && !falls_back(call, step, op, desc))
        return;
    if (!is_taken)
        answer = (moe_answer){.kernel = "cpu, through copies"};
    const int64_t mark = call->top;
    const moe_buffer scratch = moe_take_bytes(call, answer.scratch_bytes);
    call->top = mark;
    if (call->rehearsing)
        return;

    moe_message why;
    why.text[0] = '\0';
    moe_launch launch = {.device = device->state,
                         .stream = context->stream,
                         .scratch = scratch,
                         .why = &why,
                         .kernel = answer.kernel,
                         .threads = context->threads,
                         .run_threads = context->run_threads,
                         .run_threads_user = context->run_threads_user,
                         .multiprocessors = context->multiprocessors ? context->multiprocessors
                                                                     : device->multiprocessors};
    const moe_status status = is_taken ? moe_op_run(&device->driver, op, &launch, desc)
                                       : moe_stage_on_host(device, op, &launch, desc);
    if (device->log)
        (void)fprintf(stderr, "libmoe: %s:%d %s: %s\n", device->info.backend, device->info.index,
                      step, launch.kernel);
    if (status != MOE_OK)
        moe_refuse(call, status, step, "%s failed: %s", launch.kernel, why.text);
    else if (context->trace)
        context->trace(context->trace_user, step, launch.kernel);
}
