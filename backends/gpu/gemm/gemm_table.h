/* The ordered tables of GEMM kernels. A port's own entries stand ahead of the portable ones, and
 * the first entry that accepts a descriptor and fits its addresses runs. The portable entries take
 * anything at any address, so a port's need not. */
#ifndef MOE_GPU_GEMM_GEMM_TABLE_H
#define MOE_GPU_GEMM_GEMM_TABLE_H

#include "backends/gpu/support/launch.h"
#include "backends/gpu/support/row_map.h"

namespace moe
{

template <typename Desc>
struct GemmKernel {
    const char *name; /* as in "sm90/row_gemm" */
    int tier;
    /* Judges shapes, strides, types and options, never addresses. *scratch_bytes starts at 0. */
    bool (*accepts)(const Device &device, const Desc &desc, int64_t *scratch_bytes);
    /* Judges the addresses of an accepted descriptor. Null if any will do. */
    bool (*fits)(const Desc &desc);
    moe_status (*launch)(moe_launch *launch, const Desc &desc);
    /* It has no epilogues, yet with core's in their place it beats the later entries. */
    bool leaves_epilogues = false;
    /* If set on a row GEMM of a device's best tier, this runs as the device opens. It may take the
     * tier away. */
    moe_status (*check_tier)(Device *device, bool log, moe_message *why) = nullptr;
};

using RowGemmKernel = GemmKernel<moe_row_gemm_desc>;
using ReduceGemmKernel = GemmKernel<moe_reduce_gemm_desc>;

/* The port's entries, best first, each list ending in a null. */
const RowGemmKernel *const *port_row_gemms();
const ReduceGemmKernel *const *port_reduce_gemms();

inline int best_tier(const Device &device)
{
    return 31 - __builtin_clz(device.tiers);
}

const RowGemmKernel *portable_row_gemm();
const RowGemmKernel *portable_quant_gemv(); /* stands in for it under MOE_EXTRA_QUANTIZED */
const ReduceGemmKernel *portable_reduce_gemm();

constexpr uint32_t epilogue_extras = MOE_EXTRA_ACTIVATION | MOE_EXTRA_GRADIENT;
constexpr uint32_t known_extras = MOE_EXTRA_PLACES | MOE_EXTRA_BIAS | MOE_EXTRA_ADDEND |
                                  MOE_EXTRA_SCALE | MOE_EXTRA_JOIN_OUT | MOE_EXTRA_JOIN_IN |
                                  epilogue_extras | MOE_EXTRA_IDS | MOE_EXTRA_NORMALIZED;
constexpr uint32_t reduce_extras = MOE_EXTRA_PLACES | MOE_EXTRA_NORMALIZED;

/* A row GEMM's N and K, with two weights joined. */
inline int64_t width_of(const moe_row_gemm_desc &desc)
{
    return desc.weight.shape[1] * (desc.head.extras & MOE_EXTRA_JOIN_OUT ? 2 : 1);
}

inline int64_t depth_of(const moe_row_gemm_desc &desc)
{
    return desc.weight.shape[2] * (desc.head.extras & MOE_EXTRA_JOIN_IN ? 2 : 1);
}

/* Whether experts have matrices of the shape of an adapter's. Such a product waits for its wide
 * operand, and most of a usual tile would be empty. */
inline bool is_narrow(const moe_row_map &map, int64_t short_side, int64_t long_side)
{
    return present(map.offsets) && short_side <= 64 && long_side >= 256;
}

/* A kernel that takes an adapter judges it apart from the rest. */
inline moe_row_gemm_desc without_adapter(moe_row_gemm_desc desc)
{
    desc.head.extras &= ~uint32_t(MOE_EXTRA_ADAPTER);
    desc.low_in = desc.low_weight = moe_tensor{};
    return desc;
}

/* Finishes a gradient epilogue. `parts` is real [tiles][map.rows], by row, and only rows that exist
 * are read. Each slot of d_scale gets its row's parts added in order, or 0 if it has no row. */
moe_status add_scale_parts(moe_launch *launch, const moe_row_gemm_desc &desc, const void *parts,
                           int tiles);

/* Into how many parts a reduction splits each expert's rows, when it would otherwise have `blocks`
 * blocks and the device has room for `wanted`. The count never falls as rows are added. */
inline int count_splits(const moe_row_map &map, int64_t blocks, int64_t wanted,
                        int fewest_rows = 128)
{
    const int64_t most = map.rows / greater(map.experts, 1) / fewest_rows;
    return int(greater<int64_t>(lesser(wanted / blocks, most), 1));
}

/* Finishes a split reduction. `parts` is dense [splits][E][M][N], in the real type of `storage`,
 * and all of it is read. out (+)= the parts, added in order. */
moe_status add_splits(moe_launch *launch, const void *parts, int splits, moe_dtype storage,
                      const moe_tensor &out, bool accumulate);

} // namespace moe
#endif
