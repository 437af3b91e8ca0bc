#include "core/parallel/exchange.h"

#include "core/ops/plan.h"
#include "core/runtime/kernels.h"

#include <inttypes.h>
#include <stdlib.h>

moe_status moe_exchange_open(moe_peers *peers, moe_exchange **exchange)
{
    if (!peers || !exchange)
        return moe_fail(MOE_ERROR_INVALID, "%s: missing", peers ? "exchange" : "peers");
    const int32_t ranks = peers->transport.ranks;
    moe_exchange *made = calloc(1, sizeof *made);
    *exchange = NULL;
    if (!made || !moe_counts_allocate(&made->to, ranks) ||
        !moe_counts_allocate(&made->from, ranks)) {
        moe_exchange_close(made);
        return moe_fail(MOE_ERROR_MEMORY, "out of host memory");
    }
    made->peers = peers;
    moe_counts_evenly(made->to, ranks, peers->agreed.rows_per_peer);
    moe_counts_evenly(made->from, ranks, peers->agreed.rows_per_peer);
    *exchange = made;
    return MOE_OK;
}

void moe_exchange_close(moe_exchange *exchange)
{
    if (!exchange)
        return;
    free(exchange->to.counts);
    free(exchange->from.counts);
    free(exchange);
}

int64_t moe_exchange_rows(const moe_exchange *exchange)
{
    return exchange ? exchange->from.offsets[exchange->peers->transport.ranks] : 0;
}

void moe_exchange_begin(moe_call *call, const moe_peers *peers, const moe_context *context)
{
    moe_call_begin(call, context);
    if (call->context.device != peers->device)
        moe_refuse(call, MOE_ERROR_INVALID, "context.device", "not the one that the peers have");
}

moe_saved_plan moe_exchange_take_plan(moe_call *call, const moe_peers *peers, int64_t tokens)
{
    const int64_t ranks = peers->transport.ranks;
    const int64_t top_k = peers->agreed.top_k;
    const int64_t fixed = ranks * peers->agreed.rows_per_peer;
    moe_saved_plan plan;
    plan.slot_to_row = moe_take_saved(call, MOE_I32, tokens, top_k);
    plan.row_to_slot =
        moe_flatten(moe_take_saved(call, MOE_I32, fixed ? fixed : tokens * top_k, 1));
    plan.row_ids = moe_take_saved(call, MOE_I32,
                                  fixed ? fixed : tokens * (ranks < top_k ? ranks : top_k), top_k);
    return plan;
}

static void find_homes(moe_call *call, moe_homes_desc desc)
{
    if (moe_elements(&desc.ids) > 0)
        moe_call_launch(call, "homes", MOE_OP_HOMES, &desc.head);
    else
        moe_fill(call, desc.out, -1);
}

static void lower_plan(moe_call *call, const moe_peers *peers, const moe_exchange_plan_args *args)
{
    const int32_t ranks = peers->transport.ranks;
    const int64_t tokens = args->ids.shape[0];
    const moe_saved_plan plan = moe_exchange_take_plan(call, peers, tokens);
    const moe_row_map map = {.rows = moe_elements(&args->ids),
                             .experts = ranks,
                             .offsets = moe_flatten(moe_take(call, MOE_I32, 1, ranks + 1)),
                             .row_to_slot = plan.row_to_slot,
                             .slot_to_row = moe_flatten(plan.slot_to_row)};
    moe_plan_desc sort = {.capacity = peers->agreed.rows_per_peer,
                          .padded = moe_rows_are_fixed(peers),
                          .live_tokens = args->live_tokens,
                          .dropped = args->dropped};
    sort.ids = moe_take(call, MOE_I32, tokens, peers->agreed.top_k);
    sort.counts = moe_flatten(moe_take(call, MOE_I32, 1, ranks));
    find_homes(call, (moe_homes_desc){.ids = args->ids, .homes = peers->homes, .out = sort.ids});
    moe_plan_into(call, sort, &map);
    find_homes(
        call, (moe_homes_desc){.ids = args->ids,
                               .homes = peers->homes,
                               .row_to_slot = moe_slice(plan.row_to_slot, 0, plan.row_ids.shape[0]),
                               .out = plan.row_ids});
    if (!moe_rows_are_fixed(peers))
        moe_peers_note_rows(call, peers, sort.counts);
}

void moe_exchange_check_tokens(moe_call *call, const moe_peers *peers, int64_t tokens)
{
    const int64_t most = INT32_MAX / peers->transport.ranks / peers->agreed.top_k;
    if (tokens > most)
        moe_refuse(call, MOE_ERROR_INVALID, "ids",
                   "expected at most %" PRId64 " tokens, for under 2^31 slots over all ranks",
                   most);
}

moe_status moe_exchange_plan(moe_exchange *exchange, const moe_context *context,
                             const moe_exchange_plan_args *args)
{
    if (!exchange)
        return moe_fail(MOE_ERROR_INVALID, "exchange: missing");
    moe_peers *peers = exchange->peers;
    moe_call call;
    moe_exchange_plan_args own;
    moe_exchange_begin(&call, peers, context);
    moe_check_struct(&call, "args", MOE_IN, &own, sizeof own, args);
    moe_check_tensor(&call, "ids", &own.ids, MOE_IN, MOE_INTEGERS,
                     moe_matrix(MOE_ANY, peers->agreed.top_k));
    moe_exchange_check_tokens(&call, peers, own.ids.shape[0]);
    moe_check_live_tokens(&call, &own.live_tokens);
    moe_check_tensor(&call, "dropped", &own.dropped,
                     MOE_OUT | (moe_rows_are_fixed(peers) ? 0 : MOE_OPTIONAL), MOE_INT32,
                     moe_list(1));
    moe_call_use_saved(&call, own.saved, true);
    while (moe_call_pass(&call)) {
        call.saving = true; /* there is no plan without it */
        lower_plan(&call, peers, &own);
    }
    if (call.context.measure)
        return call.status;

    exchange->tokens = own.ids.shape[0];
    if (moe_rows_are_fixed(peers)) {
        exchange->state = call.status == MOE_OK ? PLANNED : WITHDRAWN;
        return call.status;
    }
    const moe_status status = moe_peers_confer(peers, call.context.stream, call.status);
    exchange->state = status == MOE_OK ? PLANNED : UNPLANNED;
    if (status == MOE_OK)
        moe_peers_read_rows(peers, exchange->to, exchange->from);
    else
        moe_counts_evenly(exchange->from, peers->transport.ranks, 0);
    return status;
}
