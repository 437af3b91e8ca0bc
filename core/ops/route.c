/* Routing: logits to ids and weights, and back. */
#include "core/ops/route.h"

#include <inttypes.h>
#include <math.h>

enum { MOST_CHOICES = 1024 };

static void check_groups(moe_call *call, const moe_routing *routing, int64_t experts,
                         moe_route_desc *desc)
{
    const int32_t groups = routing->groups ? routing->groups : 1;
    const int32_t keep = routing->keep_groups ? routing->keep_groups : 1;
    moe_check_range(call, "groups", groups, 1, experts);
    moe_check_range(call, "keep_groups", keep, 1, groups);
    moe_check_range(call, "group_score", routing->group_score, MOE_GROUP_TOP2, MOE_GROUP_MAX);
    if (call->status != MOE_OK)
        return;
    const int64_t each = experts / groups;
    if (experts % groups != 0)
        moe_refuse(call, MOE_ERROR_INVALID, "groups", "%d does not divide the %" PRId64 " experts",
                   groups, experts);
    if (groups > 1 && each == 1 && routing->group_score == MOE_GROUP_TOP2)
        moe_refuse(call, MOE_ERROR_INVALID, "group_score",
                   "the two largest need groups of at least two experts");
    const int64_t candidates = keep * each;
    const int64_t most = candidates < MOST_CHOICES ? candidates : MOST_CHOICES;
    const bool chooses = !moe_present(&routing->given_ids);
    moe_check_range(call, "top_k", routing->top_k, 1, chooses ? most : INT32_MAX);
    const bool excludes = chooses && keep < groups;
    desc->groups = excludes ? groups : 1;
    desc->keep_groups = excludes ? keep : 1;
    desc->group_score = routing->group_score;
}

int32_t moe_check_routing(moe_call *call, const moe_routing *given, int64_t tokens, int64_t experts,
                          moe_route_desc *desc)
{
    moe_routing routing;
    moe_check_struct(call, "routing", MOE_IN, &routing, sizeof routing, given);
    call->scope.outer = "routing";
    moe_check_range(call, "score", routing.score, MOE_SCORE_SOFTMAX, MOE_SCORE_IDENTITY);
    moe_check_range(call, "weighting", routing.weighting, 0, MOE_WEIGHTS_AS_SCORED);
    moe_check_range(call, "order", routing.order, MOE_ORDER_SCORE, MOE_ORDER_ID);
    moe_check_range(call, "reserved", routing.reserved, 0, 0);
    check_groups(call, &routing, experts, desc);
    if (tokens * routing.top_k > INT32_MAX)
        moe_refuse(call, MOE_ERROR_INVALID, "top_k", "expected under 2^31 slots, got %" PRId64,
                   tokens * routing.top_k);
    if (!isfinite(routing.scale))
        moe_refuse(call, MOE_ERROR_INVALID, "scale", "expected a finite number, got %g",
                   routing.scale);
    moe_check_tensor(call, "bias", &routing.bias, MOE_OPTIONAL | MOE_DENSE, moe_only(MOE_F32),
                     moe_list(experts));
    moe_check_tensor(call, "given_ids", &routing.given_ids, MOE_OPTIONAL, MOE_INTEGERS,
                     moe_matrix(tokens, routing.top_k));
    call->scope.outer = NULL;

    desc->score = routing.score;
    desc->weighting = routing.weighting;
    desc->order = routing.order;
    desc->scale = routing.scale == 0 ? 1 : routing.scale;
    desc->bias = routing.bias;
    desc->given_ids = routing.given_ids;
    return call->status == MOE_OK ? routing.top_k : 0;
}

void moe_route(moe_call *call, moe_op op, moe_route_desc desc)
{
    if (desc.logits.shape[0] > 0)
        moe_call_launch(call, op == MOE_OP_ROUTE ? "route" : "route gradient", op, &desc.head);
}

/* What both directions share. `ids_use` says whether the ids are written or read. */
static moe_route_desc check_route(moe_call *call, const moe_route_args *given, unsigned ids_use)
{
    moe_route_args args;
    moe_route_desc desc = {0};
    moe_check_struct(call, "args", MOE_IN, &args, sizeof args, given);
    moe_check_tensor(call, "logits", &args.logits, MOE_VECTORS, MOE_FLOATS,
                     moe_matrix(MOE_ANY, MOE_POSITIVE));
    const int64_t tokens = args.logits.shape[0];
    moe_check_expert_count(call, "logits", args.logits.shape[1]);
    const int32_t k = moe_check_routing(call, args.routing, tokens, args.logits.shape[1], &desc);
    moe_check_live_tokens(call, &args.live_tokens);
    moe_check_tensor(call, "ids", &args.ids, ids_use, MOE_INTEGERS, moe_matrix(tokens, k));
    if (ids_use == MOE_OUT) {
        moe_check_tensor(call, "weights", &args.weights, MOE_OUT,
                         moe_only(args.logits.dtype) | moe_only(MOE_F32), moe_matrix(tokens, k));
        desc.weights = args.weights;
    }
    desc.logits = args.logits;
    desc.live_tokens = args.live_tokens;
    desc.ids = args.ids;
    return desc;
}

moe_status moe_route_forward(const moe_context *context, const moe_route_args *args)
{
    moe_call call;
    moe_call_begin(&call, context);
    const moe_route_desc desc = check_route(&call, args, MOE_OUT);
    while (moe_call_pass(&call))
        moe_route(&call, MOE_OP_ROUTE, desc);
    return call.status;
}

moe_status moe_route_backward(const moe_context *context, const moe_route_args *args,
                              const moe_route_grads *grads)
{
    moe_call call;
    moe_route_grads own;
    moe_call_begin(&call, context);
    moe_route_desc desc = check_route(&call, args, MOE_IN);
    const moe_dtype dtype = desc.logits.dtype;
    moe_check_struct(&call, "grads", MOE_IN, &own, sizeof own, grads);
    moe_check_tensor(&call, "d_weights", &own.d_weights, MOE_IN, moe_any_float(dtype),
                     moe_matrix(desc.ids.shape[0], desc.ids.shape[1]));
    moe_check_tensor(&call, "d_logits", &own.d_logits, MOE_OUT | MOE_VECTORS,
                     moe_only(dtype) | moe_only(MOE_F32),
                     moe_matrix(desc.logits.shape[0], desc.logits.shape[1]));
    desc.d_weights = own.d_weights;
    desc.d_logits = own.d_logits;
    while (moe_call_pass(&call))
        moe_route(&call, MOE_OP_ROUTE_GRAD, desc);
    return call.status;
}
