/* A transport over an MPI communicator. MPI libraries share no binary interface, so this is
 * compiled into the caller's program, with the caller's MPI. */
#ifndef MOE_PARALLEL_MPI_H
#define MOE_PARALLEL_MPI_H

#include "parallel.h"

#include <mpi.h>

static inline const char *moe_mpi_all_to_all(void *user, void *stream,
                                             const moe_transfer *transfers, int32_t count)
{
    (void)stream;
    for (const moe_transfer *t = transfers; t < transfers + count; t++) {
        /* Counting in rows lets a transfer pass 2 GiB. */
        MPI_Datatype row;
        if (MPI_Type_contiguous((int)t->row_bytes, MPI_BYTE, &row) != MPI_SUCCESS)
            return "MPI_Type_contiguous failed";
        int error = MPI_Type_commit(&row);
        if (error == MPI_SUCCESS)
            error = MPI_Alltoallv(t->send, t->send_counts, t->send_offsets, row, t->receive,
                                  t->receive_counts, t->receive_offsets, row, *(MPI_Comm *)user);
        MPI_Type_free(&row);
        if (error != MPI_SUCCESS)
            return "MPI_Alltoallv failed";
    }
    return NULL;
}

/* `*comm` must outlive the peers. If your MPI reads device memory, set the result's `reach` to
 * MOE_REACH_DEVICE. */
static inline moe_transport moe_transport_mpi(MPI_Comm *comm)
{
    moe_transport transport = {sizeof transport, 0, 0, MOE_REACH_HOST, 0, moe_mpi_all_to_all, comm};
    MPI_Comm_rank(*comm, &transport.rank);
    MPI_Comm_size(*comm, &transport.ranks);
    return transport;
}

#endif
