/* usage: mpirun -n 2..4 mpi_test BACKEND [device]     "device" says that MPI reads its memory */
#include "ranks.h"

#include <moe/parallel_mpi.h>

#include <stdio.h>

int main(int count, char **arguments)
{
    MPI_Init(&count, &arguments);
    MPI_Comm comm = MPI_COMM_WORLD;
    moe_transport transport = moe_transport_mpi(&comm);
    moe_device *device = NULL;
    if (count > 2)
        transport.reach = MOE_REACH_DEVICE;
    if (moe_device_open(arguments[1], NULL, &device) != MOE_OK) {
        fprintf(stderr, "%s\n", moe_error_get());
        MPI_Abort(comm, 1);
    }
    const int failed = run_ranks(device, &transport);
    moe_device_close(device);
    MPI_Finalize();
    return failed > 0;
}
