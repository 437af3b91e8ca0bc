/* The matrix tiers that the emulator runs, best first. */
#include "backends/gpu/gemm_table.h"

namespace moe
{

const RowGemmKernel *const *port_row_gemms()
{
    static const RowGemmKernel *const table[] = {
        nullptr,
    };
    return table;
}

const ReduceGemmKernel *const *port_reduce_gemms()
{
    static const ReduceGemmKernel *const table[] = {
        nullptr,
    };
    return table;
}

} // namespace moe
