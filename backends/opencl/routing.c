/* Routing, the losses and the bias update. */
#include "backends/opencl/slots.h"

void route(job *j, const moe_route_desc *desc)
{
    const variant program = in_real("route", desc->logits.dtype);
    const int64_t tokens = desc->logits.shape[0];
    if (!desc->given_ids.dtype) {
        const moe_tensor group_scores =
            desc->groups > 1 ? job_take(j, program.storage, tokens, desc->groups) : MOE_ABSENT;
        LAUNCH(j, program, "choose", tokens, TENSOR(desc->logits), TENSOR(desc->bias),
               TENSOR(desc->live_tokens), TENSOR(group_scores), TENSOR(desc->ids), INT(desc->score),
               INT(desc->order), INT(desc->keep_groups), INT(desc->group_score));
    }
    const moe_tensor choices = desc->given_ids.dtype ? desc->given_ids : desc->ids;
    LAUNCH(j, program, "weigh", tokens, TENSOR(desc->logits), TENSOR(desc->live_tokens),
           TENSOR(choices), TENSOR(desc->ids), TENSOR(desc->weights), INT(desc->score),
           INT(desc->weighting), REAL(desc->scale));
}

void route_grad(job *j, const moe_route_desc *desc)
{
    LAUNCH(j, in_real("route", desc->logits.dtype), "route_grad", desc->logits.shape[0],
           TENSOR(desc->logits), TENSOR(desc->live_tokens), TENSOR(desc->ids),
           TENSOR(desc->d_weights), TENSOR(desc->addend), TENSOR(desc->d_logits), INT(desc->score),
           INT(desc->weighting), REAL(desc->scale));
}

void losses(job *j, const moe_losses_desc *desc)
{
    const variant program = in_real("losses", desc->logits.dtype);
    const int64_t tokens = desc->logits.shape[0];
    const moe_tensor terms = job_take(j, program.storage, tokens, 2);
    LAUNCH(j, program, "loss_terms", tokens, TENSOR(desc->logits), TENSOR(desc->counts),
           TENSOR(desc->live_tokens), TENSOR(terms), INT(desc->score),
           INT(desc->balance_loss.dtype), INT(desc->z_loss.dtype));
    LAUNCH(j, program, "loss_totals", 2, TENSOR(terms), TENSOR(desc->live_tokens),
           TENSOR(desc->balance_loss), TENSOR(desc->z_loss), INT(tokens),
           INT(desc->logits.shape[1]), INT(desc->top_k));
}

void losses_grad(job *j, const moe_losses_desc *desc)
{
    LAUNCH(j, in_real("losses", desc->logits.dtype), "losses_grad", desc->logits.shape[0],
           TENSOR(desc->logits), TENSOR(desc->counts), TENSOR(desc->live_tokens),
           TENSOR(desc->balance_loss), TENSOR(desc->z_loss), TENSOR(desc->d_logits),
           INT(desc->score), INT(desc->top_k));
}

void update_bias(job *j, const moe_bias_desc *desc)
{
    LAUNCH(j, in_real("losses", MOE_F32), "update_bias", 1, TENSOR(desc->counts),
           TENSOR(desc->bias), REAL(desc->rate));
}
