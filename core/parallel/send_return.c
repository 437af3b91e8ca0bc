/* An exchange's send and return. */
#include "core/parallel/exchange.h"
#include "core/runtime/kernels.h"

#include <stdlib.h>
#include <string.h>

/* The parts of a send or a return. Flags travel only with fixed rows, and ids only in a send. */
enum { VECTORS, WEIGHTS, IDS, FLAGS };

typedef struct trip {
    moe_exchange *exchange;
    bool is_send;
    bool has_left; /* the transport has been called */
    moe_exchange_args args;
    moe_part parts[MOE_MOST_PARTS];
} trip;

static bool travels(const trip *t, int part)
{
    return part == IDS ? t->is_send : part != FLAGS || moe_rows_are_fixed(t->exchange->peers);
}

/* Gives each part its splits, and tensors of the right shapes with no memory. */
static void shape_parts(trip *t)
{
    const moe_peers *peers = t->exchange->peers;
    const moe_peers_args *agreed = &peers->agreed;
    const moe_dtype dtypes[] = {agreed->dtype, moe_real_dtype(agreed->dtype), MOE_I32, MOE_I32};
    const int64_t widths[] = {agreed->hidden, agreed->top_k, agreed->top_k, 1};
    const int32_t ranks = peers->transport.ranks;
    for (int i = VECTORS; i <= FLAGS; i++) {
        moe_part *part = &t->parts[i];
        part->to = i == FLAGS ? peers->one_each : t->is_send ? t->exchange->to : t->exchange->from;
        part->from = i == FLAGS   ? peers->one_each
                     : t->is_send ? t->exchange->from
                                  : t->exchange->to;
        part->send = moe_tensor_2d(NULL, dtypes[i], part->to.offsets[ranks], widths[i]);
        part->receive = moe_tensor_2d(NULL, dtypes[i], part->from.offsets[ranks], widths[i]);
    }
}

static moe_status leave(trip *t, void *stream)
{
    const moe_peers *peers = t->exchange->peers;
    moe_part parts[MOE_MOST_PARTS];
    int count = 0;
    for (int i = VECTORS; i <= FLAGS; i++)
        if (travels(t, i))
            parts[count++] = t->parts[i];
    t->has_left = true;
    return moe_transfer_parts(&peers->transport, peers->device, stream, parts, count);
}

static void transfer(moe_call *call, trip *t)
{
    t->parts[FLAGS].send = t->exchange->peers->zeros;
    t->parts[FLAGS].receive = moe_reshape(t->args.refused, t->args.refused.shape[0], 1);
    if (!call->rehearsing && call->status == MOE_OK)
        call->status = leave(t, call->context.stream);
}

/* `given`, or else room for what is sent or received in its place. */
static moe_tensor given_or_taken(moe_call *call, moe_tensor given, const moe_tensor *like,
                                 int64_t rows)
{
    return moe_present(&given) ? given : moe_take(call, like->dtype, rows, like->shape[1]);
}

/* A call's own rows, in room for as many as there can be: sizes never depend on data. */
static moe_tensor take_rows(moe_call *call, const moe_saved_plan *plan, const moe_tensor *like)
{
    const moe_tensor room = moe_take(call, like->dtype, plan->row_ids.shape[0], like->shape[1]);
    return call->context.measure ? room : moe_slice(room, 0, like->shape[0]);
}

static void pack(moe_call *call, const moe_saved_plan *plan, moe_tensor x, moe_tensor *rows)
{
    *rows = take_rows(call, plan, rows);
    const moe_dispatch_desc desc = {.top_k = plan->slot_to_row.shape[1],
                                    .row_to_slot = moe_slice(plan->row_to_slot, 0, rows->shape[0]),
                                    .x = x,
                                    .rows = *rows};
    moe_dispatch(call, desc);
}

static void lower_send(moe_call *call, trip *t)
{
    const moe_exchange_args *args = &t->args;
    const moe_saved_plan plan = moe_exchange_take_plan(call, t->exchange->peers, args->x.shape[0]);
    const moe_tensor given[] = {args->rows, args->row_weights, args->row_ids};
    shape_parts(t);
    pack(call, &plan, args->x, &t->parts[VECTORS].send);
    pack(call, &plan, args->weights, &t->parts[WEIGHTS].send);
    t->parts[IDS].send = plan.row_ids;
    for (int i = VECTORS; i <= IDS; i++)
        t->parts[i].receive =
            given_or_taken(call, given[i], &t->parts[i].receive, args->rows.shape[0]);
    transfer(call, t);
}

static void lower_return(moe_call *call, trip *t)
{
    const moe_exchange_args *args = &t->args;
    const moe_saved_plan plan = moe_exchange_take_plan(call, t->exchange->peers, args->x.shape[0]);
    const moe_tensor sums[] = {args->x, args->weights};
    moe_part *weights = &t->parts[WEIGHTS];
    shape_parts(t);
    t->parts[VECTORS].send = args->rows;
    weights->send = given_or_taken(call, args->row_weights, &weights->send, args->rows.shape[0]);
    if (!moe_present(&args->row_weights))
        moe_fill(call, weights->send, 0);
    for (int i = VECTORS; i <= WEIGHTS; i++)
        t->parts[i].receive = take_rows(call, &plan, &t->parts[i].receive);
    transfer(call, t);
    for (int i = VECTORS; i <= WEIGHTS; i++)
        moe_combine(call, (moe_combine_desc){.limit = t->parts[i].receive.shape[0],
                                             .rows = t->parts[i].receive,
                                             .index = plan.slot_to_row,
                                             .y = sums[i]});
}

/* Plays this rank's part with zeros, absent ids and a raised flag, in memory of its own. */
static moe_status abstain(trip *t, void *stream)
{
    moe_device *device = t->exchange->peers->device;
    int64_t bytes = 0;
    shape_parts(t);
    for (moe_part *part = t->parts; part <= &t->parts[FLAGS]; part++) {
        part->send.offset = bytes;
        bytes += moe_span_bytes(&part->send);
    }
    const int64_t sent = bytes;
    for (moe_part *part = t->parts; part <= &t->parts[FLAGS]; part++) {
        part->receive.offset = bytes;
        bytes += moe_span_bytes(&part->receive);
    }
    char *host = calloc((size_t)sent, 1);
    if (!host)
        return moe_fail(MOE_ERROR_MEMORY, "out of host memory");
    memset(host + t->parts[IDS].send.offset, 0xFF, (size_t)moe_span_bytes(&t->parts[IDS].send));
    for (int64_t at = t->parts[FLAGS].send.offset; at < sent; at += sizeof(int32_t))
        memcpy(host + at, &(int32_t){1}, sizeof(int32_t));

    void *memory = NULL;
    moe_status status = moe_memory_allocate(device, bytes, &memory);
    for (moe_part *part = t->parts; part <= &t->parts[FLAGS]; part++)
        part->send.memory = part->receive.memory = memory;
    if (status == MOE_OK)
        status = moe_memory_upload(device, stream, memory, 0, host, sent);
    if (status == MOE_OK)
        status = leave(t, stream);
    if (status == MOE_OK)
        status = moe_device_synchronize(device, stream);
    moe_memory_free(device, memory);
    free(host);
    return status;
}

static void check_trip(moe_call *call, const moe_exchange_args *given, trip *t)
{
    const moe_exchange *exchange = t->exchange;
    const moe_peers_args *agreed = &exchange->peers->agreed;
    const bool measures = call->context.measure;
    const unsigned tokens_side = MOE_VECTORS | (t->is_send ? MOE_IN : MOE_OUT);
    const unsigned rows_side = MOE_DENSE | (t->is_send ? MOE_OUT : MOE_IN);
    const unsigned real = moe_only(moe_real_dtype(agreed->dtype));
    moe_exchange_args *args = &t->args;
    moe_check_struct(call, "args", MOE_IN, args, sizeof *args, given);
    if (!measures && exchange->state != PLANNED)
        moe_refuse(call, MOE_ERROR_INVALID, "exchange", "%s",
                   exchange->state == WITHDRAWN ? "an earlier call of it was refused"
                                                : "has no plan");
    moe_check_tensor(call, "x", &args->x, tokens_side, moe_only(agreed->dtype),
                     moe_matrix(measures ? MOE_ANY : exchange->tokens, agreed->hidden));
    moe_exchange_check_tokens(call, exchange->peers, args->x.shape[0]);
    moe_check_tensor(call, "rows", &args->rows, rows_side, moe_only(agreed->dtype),
                     moe_matrix(measures ? MOE_ANY : moe_exchange_rows(exchange), agreed->hidden));
    const unsigned pair =
        moe_present(&args->weights) || moe_present(&args->row_weights) ? 0 : MOE_OPTIONAL;
    const moe_shape row_slots = moe_matrix(args->rows.shape[0], agreed->top_k);
    moe_check_tensor(call, "weights", &args->weights, tokens_side | pair, real,
                     moe_matrix(args->x.shape[0], agreed->top_k));
    moe_check_tensor(call, "row_weights", &args->row_weights, rows_side | pair, real, row_slots);
    if (t->is_send)
        moe_check_tensor(call, "row_ids", &args->row_ids, rows_side | MOE_OPTIONAL, MOE_INT32,
                         row_slots);
    if (moe_rows_are_fixed(exchange->peers))
        moe_check_tensor(call, "refused", &args->refused, MOE_OUT | MOE_DENSE, MOE_INT32,
                         moe_list(exchange->peers->transport.ranks));
    else if (moe_present(&args->refused))
        moe_refuse(call, MOE_ERROR_INVALID, "refused", "with exact counts, the next plan tells");
    moe_call_use_saved(call, args->saved, false);
}

static moe_status travel(moe_exchange *exchange, const moe_context *context,
                         const moe_exchange_args *args, bool is_send)
{
    if (!exchange)
        return moe_fail(MOE_ERROR_INVALID, "exchange: missing");
    moe_call call;
    trip t = {.exchange = exchange, .is_send = is_send};
    moe_exchange_begin(&call, exchange->peers, context);
    check_trip(&call, args, &t);
    while (moe_call_pass(&call))
        (is_send ? lower_send : lower_return)(&call, &t);
    if (call.status == MOE_OK || call.context.measure)
        return call.status;
    /* With exact counts and no plan there is nothing to take part in: nobody knows the sizes. */
    if (exchange->state == UNPLANNED && !moe_rows_are_fixed(exchange->peers))
        return call.status;
    exchange->state = WITHDRAWN;
    exchange->peers->has_refused = true;
    const moe_status status = t.has_left ? MOE_OK : abstain(&t, call.context.stream);
    return status == MOE_OK ? call.status : status;
}

moe_status moe_exchange_send(moe_exchange *exchange, const moe_context *context,
                             const moe_exchange_args *args)
{
    return travel(exchange, context, args, true);
}

moe_status moe_exchange_return(moe_exchange *exchange, const moe_context *context,
                               const moe_exchange_args *args)
{
    return travel(exchange, context, args, false);
}
