#include "core/parallel/peers.h"

#include "core/runtime/check.h"
#include "core/runtime/kernels.h"

#include <stdlib.h>
#include <string.h>

static int64_t notes_bytes(const moe_peers *peers)
{
    return (int64_t)peers->transport.ranks * NOTE_WORDS * (int64_t)sizeof(int32_t);
}

static const int32_t *note_from(const moe_peers *peers, int32_t rank)
{
    return peers->host_notes + (size_t)(peers->transport.ranks + rank) * NOTE_WORDS;
}

static moe_status write_notes(moe_peers *peers, void *stream, int32_t rows)
{
    peers->note[NOTE_ROWS] = rows;
    for (int32_t rank = 0; rank < peers->transport.ranks; rank++)
        memcpy(peers->host_notes + (size_t)rank * NOTE_WORDS, peers->note, sizeof peers->note);
    return moe_memory_upload(peers->device, stream, peers->notes.memory, 0, peers->host_notes,
                             notes_bytes(peers));
}

void moe_peers_note_rows(moe_call *call, const moe_peers *peers, moe_tensor counts)
{
    moe_dispatch_desc copy = {.top_k = 1,
                              .row_to_slot = peers->ranks,
                              .x = moe_reshape(counts, peers->transport.ranks, 1),
                              .rows = moe_columns(peers->notes, NOTE_ROWS, 1)};
    copy.rows.shape[0] = peers->transport.ranks;
    copy.x.dtype = copy.rows.dtype = MOE_F32; /* a dispatch copies bits */
    moe_dispatch(call, copy);
}

static moe_status check_note(const moe_peers *peers, int32_t rank)
{
    static const char *const names[] = {"experts", "top_k", "hidden", "dtype", "rows_per_peer"};
    const int32_t *own = peers->note;
    const int32_t *other = note_from(peers, rank);
    if (other[NOTE_ROWS] == NOTE_REFUSES)
        return moe_fail(MOE_ERROR_PEER, "rank %d: its call was refused", rank);
    if (other[NOTE_ROWS] < 0)
        return moe_fail(MOE_ERROR_PEER, "rank %d: a send or return since its last plan was refused",
                        rank);
    for (int word = NOTE_EXPERTS; word < NOTE_PLACEMENT; word++)
        if (other[word] != own[word])
            return moe_fail(MOE_ERROR_PEER, "%s: is %d here, and %d on rank %d",
                            names[word - NOTE_EXPERTS], own[word], other[word], rank);
    if (memcmp(other + NOTE_PLACEMENT, own + NOTE_PLACEMENT, 2 * sizeof *own) != 0)
        return moe_fail(MOE_ERROR_PEER, "placement: differs on rank %d", rank);
    if (other[NOTE_PHASE] != own[NOTE_PHASE])
        return moe_fail(MOE_ERROR_PEER, "rank %d: is %s", rank,
                        other[NOTE_PHASE] ? "planning, not setting up"
                                          : "setting up, not planning");
    return MOE_OK;
}

moe_status moe_peers_confer(moe_peers *peers, void *stream, moe_status own)
{
    const int32_t ranks = peers->transport.ranks;
    moe_part part = {peers->notes, peers->notes, peers->one_each, peers->one_each};
    part.receive.offset = notes_bytes(peers);
    moe_status status = MOE_OK;
    if (own != MOE_OK || peers->has_refused)
        status = write_notes(peers, stream, own != MOE_OK ? NOTE_REFUSES : NOTE_HAS_REFUSED);
    peers->has_refused = false;
    if (status == MOE_OK)
        status = moe_transfer_parts(&peers->transport, peers->device, stream, &part, 1);
    if (status == MOE_OK)
        status = moe_memory_download(peers->device, stream, peers->host_notes, peers->notes.memory,
                                     0, 2 * notes_bytes(peers));
    if (status == MOE_OK)
        status = own;
    for (int32_t rank = 0; rank < ranks && status == MOE_OK; rank++)
        status = check_note(peers, rank);
    return status;
}

void moe_peers_read_rows(const moe_peers *peers, moe_counts to, moe_counts from)
{
    for (int32_t rank = 0; rank < peers->transport.ranks; rank++) {
        to.counts[rank] = peers->host_notes[(size_t)rank * NOTE_WORDS + NOTE_ROWS];
        from.counts[rank] = note_from(peers, rank)[NOTE_ROWS];
        to.offsets[rank + 1] = to.offsets[rank] + to.counts[rank];
        from.offsets[rank + 1] = from.offsets[rank] + from.counts[rank];
    }
}

static void check_peers_args(moe_call *call, const moe_peers_args *given, moe_peers *peers)
{
    const int32_t ranks = peers->transport.ranks;
    moe_peers_args *args = &peers->agreed;
    moe_check_struct(call, "args", MOE_IN, args, sizeof *args, given);
    moe_check_range(call, "experts", args->experts, 1, MOE_MOST_EXPERTS);
    moe_check_range(call, "top_k", args->top_k, 1, INT32_MAX / 8);
    moe_check_range(call, "hidden", args->hidden, 1, INT32_MAX / 8);
    moe_check_range(call, "rows_per_peer", args->rows_per_peer, 0,
                    INT32_MAX / ranks / (args->top_k > 0 ? args->top_k : 1));
    moe_check_range(call, "reserved", args->reserved, 0, 0);
    moe_tensor vectors = moe_tensor_1d(NULL, args->dtype, 0);
    moe_check_tensor(call, "dtype", &vectors, MOE_IN, MOE_FLOATS, moe_list(0));
    for (int32_t e = 0; args->placement && e < args->experts && call->status == MOE_OK; e++)
        moe_check_range(call, "placement", args->placement[e], 0, ranks - 1);
}

/* Fills in `homes`, and returns a hash of it. `held` starts as zeros, one for each rank. */
static uint64_t place_experts(const moe_peers *peers, int32_t *homes, int32_t *held)
{
    const moe_peers_args *args = &peers->agreed;
    uint64_t hash = 0;
    for (int64_t e = 0; e < args->experts; e++) {
        const int32_t rank =
            args->placement ? args->placement[e]
                            : (int32_t)(((e + 1) * peers->transport.ranks - 1) / args->experts);
        homes[2 * e] = rank;
        homes[2 * e + 1] = held[rank]++;
        hash = (hash ^ hash >> 29 ^ (uint64_t)rank) * UINT64_C(0x9E3779B97F4A7C15) + 1;
    }
    return hash;
}

/* The three constant tables share an allocation, which `homes` starts. */
static moe_status make_tables(moe_peers *peers, void *stream)
{
    const moe_peers_args *args = &peers->agreed;
    const int64_t ranks = peers->transport.ranks;
    const int64_t first_rank = 2 * (int64_t)args->experts;
    const int64_t words = first_rank + 2 * ranks;
    int32_t *tables = calloc((size_t)words, sizeof *tables);
    if (!tables)
        return moe_fail(MOE_ERROR_MEMORY, "out of host memory");
    const uint64_t hash = place_experts(peers, tables, tables + first_rank);
    for (int32_t rank = 0; rank < ranks; rank++)
        tables[first_rank + rank] = rank;
    const int32_t agreed[] = {args->experts, args->top_k, args->hidden, args->dtype,
                              args->rows_per_peer};
    memcpy(peers->note + NOTE_EXPERTS, agreed, sizeof agreed);
    memcpy(peers->note + NOTE_PLACEMENT, &hash, sizeof hash);

    void *memory = NULL;
    moe_status status = moe_memory_allocate(peers->device, 4 * words, &memory);
    if (status == MOE_OK)
        status = moe_memory_upload(peers->device, stream, memory, 0, tables, 4 * words);
    free(tables);
    peers->homes = moe_tensor_2d(memory, MOE_I32, args->experts, 2);
    peers->ranks = moe_tensor_1d(memory, MOE_I32, ranks);
    peers->ranks.offset = 4 * first_rank;
    peers->zeros = moe_tensor_2d(memory, MOE_I32, ranks, 1);
    peers->zeros.offset = 4 * (first_rank + ranks);
    return status == MOE_OK ? write_notes(peers, stream, 0) : status;
}

/* The little that a rank needs in order to tell the others that it has failed. */
static moe_status make_notes(moe_peers *peers)
{
    const int32_t ranks = peers->transport.ranks;
    peers->host_notes = malloc(2 * (size_t)notes_bytes(peers));
    if (!peers->host_notes || !moe_counts_allocate(&peers->one_each, ranks))
        return moe_fail(MOE_ERROR_MEMORY, "out of host memory");
    moe_counts_evenly(peers->one_each, ranks, 1);
    peers->notes = moe_tensor_2d(NULL, MOE_I32, 2 * (int64_t)ranks, NOTE_WORDS);
    return moe_memory_allocate(peers->device, 2 * notes_bytes(peers), &peers->notes.memory);
}

static moe_status set_up(moe_call *call, const moe_peers_args *args, moe_peers *peers)
{
    void *stream = call->context.stream;
    moe_status status = make_notes(peers);
    if (status != MOE_OK)
        return status;
    check_peers_args(call, args, peers);
    status = call->status == MOE_OK ? make_tables(peers, stream) : call->status;
    status = moe_peers_confer(peers, stream, status);
    peers->agreed.placement = NULL;
    peers->note[NOTE_PHASE] = 1;
    return status == MOE_OK ? write_notes(peers, stream, 0) : status;
}

moe_status moe_peers_open(const moe_context *context, const moe_transport *transport,
                          const moe_peers_args *args, moe_peers **peers)
{
    moe_call call;
    moe_transport own;
    if (peers)
        *peers = NULL;
    moe_call_begin(&call, context);
    if (!moe_check_transport(&call, transport, &own))
        return call.status;
    if (!peers)
        moe_refuse(&call, MOE_ERROR_INVALID, "peers", "missing");
    moe_peers *made = calloc(1, sizeof *made);
    if (!made)
        return moe_fail(MOE_ERROR_MEMORY, "out of host memory");
    made->device = call.context.device;
    made->transport = own;
    const moe_status status = set_up(&call, args, made);
    if (status == MOE_OK && peers)
        *peers = made;
    else
        moe_peers_close(made);
    return status;
}

void moe_peers_close(moe_peers *peers)
{
    if (!peers)
        return;
    moe_memory_free(peers->device, peers->notes.memory);
    moe_memory_free(peers->device, peers->homes.memory);
    free(peers->one_each.counts);
    free(peers->host_notes);
    free(peers);
}
