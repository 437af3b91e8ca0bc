/* The tables of a port that has no GEMM kernels but the portable ones. */
#include "backends/gpu/gemm/gemm_table.h"

namespace moe
{

const RowGemmKernel *const *port_row_gemms()
{
    static const RowGemmKernel *const end = nullptr;
    return &end;
}

const ReduceGemmKernel *const *port_reduce_gemms()
{
    static const ReduceGemmKernel *const end = nullptr;
    return &end;
}

} // namespace moe
