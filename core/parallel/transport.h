/* All-to-alls of device memory, over a transport that may reach only the host's. */
#ifndef MOE_CORE_PARALLEL_TRANSPORT_H
#define MOE_CORE_PARALLEL_TRANSPORT_H

#include "core/runtime/call.h"

#include <moe/parallel.h>

enum { MOE_MOST_PARTS = 4 };

/* The rows that go to each rank, or that come from each. */
typedef struct moe_counts {
    int32_t *counts;  /* [ranks] */
    int32_t *offsets; /* [ranks+1] */
} moe_counts;

/* One all-to-all between two dense matrices of one type and width. */
typedef struct moe_part {
    moe_tensor send;
    moe_tensor receive;
    moe_counts to;
    moe_counts from;
} moe_part;

/* Makes room for a split, whose `counts` is what to free. False if there is no memory. */
bool moe_counts_allocate(moe_counts *to, int32_t ranks);
void moe_counts_evenly(moe_counts to, int32_t ranks, int32_t rows);

/* Returns false, with the call refused, if there is no way to reach the other ranks. */
bool moe_check_transport(moe_call *call, const moe_transport *given, moe_transport *own);

moe_status moe_transfer_parts(const moe_transport *transport, moe_device *device, void *stream,
                              const moe_part *parts, int count);

#endif
