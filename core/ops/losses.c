/* Load balancing: the two auxiliary losses, and the selection bias's update. */
#include "core/runtime/check.h"
#include "core/runtime/kernels.h"

#include <math.h>

/* `args` holds the losses, or in their place their gradients. */
static moe_losses_desc check_losses(moe_call *call, moe_losses_args *args, bool is_forward)
{
    moe_check_tensor(call, "logits", &args->logits, MOE_VECTORS, MOE_FLOATS,
                     moe_matrix(MOE_ANY, MOE_POSITIVE));
    const int64_t experts = args->logits.shape[1];
    const unsigned use = MOE_OPTIONAL | (is_forward ? MOE_OUT : MOE_IN);
    const unsigned dtypes = is_forward ? moe_only(moe_real_dtype(args->logits.dtype))
                                       : moe_any_float(args->logits.dtype);
    moe_check_expert_count(call, "logits", experts);
    moe_check_range(call, "score", args->score, MOE_SCORE_SOFTMAX, MOE_SCORE_IDENTITY);
    moe_check_live_tokens(call, &args->live_tokens);
    moe_check_tensor(call, is_forward ? "balance_loss" : "d_balance_loss", &args->balance_loss, use,
                     dtypes, moe_list(1));
    moe_check_tensor(call, is_forward ? "z_loss" : "d_z_loss", &args->z_loss, use, dtypes,
                     moe_list(1));
    const bool balances = moe_present(&args->balance_loss);
    if (balances) {
        moe_check_range(call, "top_k", args->top_k, 1, INT32_MAX);
        moe_check_tensor(call, "counts", &args->counts, MOE_DENSE, MOE_INT32, moe_list(experts));
    }
    return (moe_losses_desc){.score = args->score,
                             .top_k = balances ? args->top_k : 1,
                             .logits = args->logits,
                             .counts = balances ? args->counts : MOE_ABSENT,
                             .live_tokens = args->live_tokens,
                             .balance_loss = args->balance_loss,
                             .z_loss = args->z_loss};
}

static bool has_work(const moe_losses_desc *desc)
{
    return desc->logits.shape[0] > 0 &&
           (moe_present(&desc->balance_loss) || moe_present(&desc->z_loss));
}

moe_status moe_losses_forward(const moe_context *context, const moe_losses_args *args)
{
    moe_call call;
    moe_losses_args own;
    moe_call_begin(&call, context);
    moe_check_struct(&call, "args", MOE_IN, &own, sizeof own, args);
    moe_losses_desc desc = check_losses(&call, &own, true);
    while (moe_call_pass(&call)) {
        if (has_work(&desc)) {
            moe_call_launch(&call, "losses", MOE_OP_LOSSES, &desc.head);
        } else {
            moe_fill(&call, desc.balance_loss, 0);
            moe_fill(&call, desc.z_loss, 0);
        }
    }
    return call.status;
}

moe_status moe_losses_backward(const moe_context *context, const moe_losses_args *args,
                               const moe_losses_grads *grads)
{
    moe_call call;
    moe_losses_args own;
    moe_losses_grads own_grads;
    moe_call_begin(&call, context);
    moe_check_struct(&call, "args", MOE_IN, &own, sizeof own, args);
    moe_check_struct(&call, "grads", MOE_IN, &own_grads, sizeof own_grads, grads);
    own.balance_loss = own_grads.d_balance_loss;
    own.z_loss = own_grads.d_z_loss;
    moe_losses_desc desc = check_losses(&call, &own, false);
    desc.d_logits = own_grads.d_logits;
    moe_check_tensor(&call, "d_logits", &desc.d_logits, MOE_OUT | MOE_VECTORS,
                     moe_only(desc.logits.dtype) | moe_only(MOE_F32),
                     moe_matrix(desc.logits.shape[0], desc.logits.shape[1]));
    while (moe_call_pass(&call)) {
        if (has_work(&desc))
            moe_call_launch(&call, "losses gradient", MOE_OP_LOSSES_GRAD, &desc.head);
        else
            moe_fill(&call, desc.d_logits, 0);
    }
    return call.status;
}

moe_status moe_bias_update(const moe_context *context, const moe_bias_args *args)
{
    moe_call call;
    moe_bias_args own;
    moe_call_begin(&call, context);
    moe_check_struct(&call, "args", MOE_IN, &own, sizeof own, args);
    if (!isfinite(own.rate))
        moe_refuse(&call, MOE_ERROR_INVALID, "rate", "expected a finite number, got %g", own.rate);
    moe_check_tensor(&call, "counts", &own.counts, MOE_DENSE, MOE_INTEGERS, moe_list(MOE_POSITIVE));
    moe_check_expert_count(&call, "counts", own.counts.shape[0]);
    moe_check_tensor(&call, "bias", &own.bias, MOE_OUT | MOE_DENSE, moe_only(MOE_F32),
                     moe_list(own.counts.shape[0]));
    moe_bias_desc desc = {.rate = own.rate, .counts = own.counts, .bias = own.bias};
    while (moe_call_pass(&call))
        moe_call_launch(&call, "bias update", MOE_OP_BIAS, &desc.head);
    return call.status;
}
