#include "core/parallel/transport.h"

#include "core/runtime/check.h"

#include <stdlib.h>
#include <string.h>

bool moe_counts_allocate(moe_counts *to, int32_t ranks)
{
    to->counts = calloc(2 * (size_t)ranks + 1, sizeof *to->counts);
    to->offsets = to->counts ? to->counts + ranks : NULL;
    return to->counts != NULL;
}

void moe_counts_evenly(moe_counts to, int32_t ranks, int32_t rows)
{
    for (int32_t rank = 0; rank < ranks; rank++) {
        to.counts[rank] = rows;
        to.offsets[rank + 1] = (rank + 1) * rows;
    }
}

bool moe_check_transport(moe_call *call, const moe_transport *given, moe_transport *own)
{
    if (!moe_check_struct(call, "transport", MOE_IN, own, sizeof *own, given))
        return false;
    const moe_device *device = call->context.device;
    moe_check_range(call, "transport.ranks", own->ranks, 1, MOE_MOST_EXPERTS);
    moe_check_range(call, "transport.rank", own->rank, 0, (int64_t)own->ranks - 1);
    moe_check_range(call, "transport.reach", own->reach, MOE_REACH_HOST, MOE_REACH_STREAM);
    moe_check_range(call, "transport.reserved", own->reserved, 0, 0);
    if (!own->all_to_all)
        moe_refuse(call, MOE_ERROR_INVALID, "transport.all_to_all", "missing");
    if (own->reach != MOE_REACH_HOST && !(device->driver.flags & MOE_DRIVER_ADDRESSES))
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, "transport.reach",
                   "%s's memory has no addresses, so it needs MOE_REACH_HOST",
                   device->info.backend);
    return call->status == MOE_OK;
}

static int64_t row_bytes(const moe_part *part)
{
    return part->send.shape[1] * moe_dtype_bytes(part->send.dtype);
}

static void *address(const moe_tensor *tensor)
{
    return tensor->memory ? (char *)tensor->memory + tensor->offset : NULL;
}

static moe_status run(const moe_transport *transport, void *stream, const moe_transfer *transfers,
                      int count)
{
    const char *failure = transport->all_to_all(transport->user, stream, transfers, count);
    return failure ? moe_fail(MOE_ERROR_DEVICE, "transport: %s", failure) : MOE_OK;
}

static moe_status run_through_host(const moe_transport *transport, moe_device *device, void *stream,
                                   const moe_part *parts, moe_transfer *transfers, int count)
{
    int64_t sent[MOE_MOST_PARTS];
    int64_t received[MOE_MOST_PARTS];
    int64_t bytes = 1;
    for (int i = 0; i < count; i++) {
        sent[i] = parts[i].to.offsets[transport->ranks] * transfers[i].row_bytes;
        received[i] = parts[i].from.offsets[transport->ranks] * transfers[i].row_bytes;
        bytes += sent[i] + received[i];
    }
    char *const host = malloc((size_t)bytes);
    if (!host)
        return moe_fail(MOE_ERROR_MEMORY, "transport: out of host memory");
    char *next = host;
    moe_status status = MOE_OK;
    for (int i = 0; i < count && status == MOE_OK; i++) {
        const moe_tensor *from = &parts[i].send;
        status = moe_memory_download(device, stream, next, from->memory, from->offset, sent[i]);
        transfers[i].send = next;
        transfers[i].receive = next + sent[i];
        next += sent[i] + received[i];
    }
    if (status == MOE_OK)
        status = run(transport, stream, transfers, count);
    for (int i = 0; i < count && status == MOE_OK; i++)
        status = moe_memory_upload(device, stream, parts[i].receive.memory, parts[i].receive.offset,
                                   transfers[i].receive, received[i]);
    free(host);
    return status;
}

moe_status moe_transfer_parts(const moe_transport *transport, moe_device *device, void *stream,
                              const moe_part *parts, int count)
{
    moe_transfer transfers[MOE_MOST_PARTS] = {{0}};
    for (int i = 0; i < count; i++)
        transfers[i] = (moe_transfer){.row_bytes = row_bytes(&parts[i]),
                                      .send_counts = parts[i].to.counts,
                                      .send_offsets = parts[i].to.offsets,
                                      .receive_counts = parts[i].from.counts,
                                      .receive_offsets = parts[i].from.offsets};
    if (transport->reach == MOE_REACH_HOST && strcmp(device->info.backend, "cpu") != 0)
        return run_through_host(transport, device, stream, parts, transfers, count);
    for (int i = 0; i < count; i++) {
        transfers[i].send = address(&parts[i].send);
        transfers[i].receive = address(&parts[i].receive);
    }
    const moe_status status =
        transport->reach == MOE_REACH_DEVICE ? moe_device_synchronize(device, stream) : MOE_OK;
    return status == MOE_OK ? run(transport, stream, transfers, count) : status;
}
