/* A transport over an NCCL communicator, which must be a blocking one, as is the default. It is
 * compiled into the caller's program, with the caller's NCCL. */
#ifndef MOE_PARALLEL_NCCL_H
#define MOE_PARALLEL_NCCL_H

#include "parallel.h"

#include <nccl.h>

static inline ncclResult_t moe_nccl_swap(const moe_transfer *t, int rank, ncclComm_t comm,
                                         cudaStream_t stream)
{
    const size_t row = (size_t)t->row_bytes;
    ncclResult_t result = ncclSuccess;
    if (t->send_counts[rank] > 0)
        result = ncclSend((const char *)t->send + row * (size_t)t->send_offsets[rank],
                          row * (size_t)t->send_counts[rank], ncclUint8, rank, comm, stream);
    if (t->receive_counts[rank] > 0 && result == ncclSuccess)
        result = ncclRecv((char *)t->receive + row * (size_t)t->receive_offsets[rank],
                          row * (size_t)t->receive_counts[rank], ncclUint8, rank, comm, stream);
    return result;
}

/* One group, so that all the transfers share a launch. */
static inline const char *moe_nccl_all_to_all(void *user, void *stream,
                                              const moe_transfer *transfers, int32_t count)
{
    ncclComm_t comm = (ncclComm_t)user;
    int ranks = 0;
    ncclResult_t result = ncclCommCount(comm, &ranks);
    if (result == ncclSuccess)
        result = ncclGroupStart();
    if (result != ncclSuccess)
        return ncclGetErrorString(result);
    for (int32_t i = 0; i < count; i++)
        for (int rank = 0; rank < ranks && result == ncclSuccess; rank++)
            result = moe_nccl_swap(&transfers[i], rank, comm, (cudaStream_t)stream);
    const ncclResult_t ended = ncclGroupEnd();
    if (result == ncclSuccess)
        result = ended;
    return result == ncclSuccess ? NULL : ncclGetErrorString(result);
}

static inline moe_transport moe_transport_nccl(ncclComm_t comm)
{
    moe_transport transport = {sizeof transport,    0,   0, MOE_REACH_STREAM, 0,
                               moe_nccl_all_to_all, comm};
    ncclCommUserRank(comm, &transport.rank);
    ncclCommCount(comm, &transport.ranks);
    return transport;
}

#endif
