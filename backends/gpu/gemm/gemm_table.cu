/* Choosing a GEMM kernel from the tables. */
#include "backends/gpu/gemm/gemm_table.h"
#include "backends/gpu/slots.h"

namespace moe
{
namespace
{

template <typename Desc>
using Entries = const GemmKernel<Desc> *const *;

template <typename Desc>
bool takes(const GemmKernel<Desc> &kernel, const Device &device, const Desc &desc, int64_t *scratch)
{
    *scratch = 0;
    return (device.tiers >> kernel.tier & 1) && kernel.accepts(device, desc, scratch);
}

/* Names the first of the port's kernels that accepts, with scratch for any of them that might run.
 */
template <typename Desc>
bool ask_port(Entries<Desc> table, const Device &device, const Desc &desc, moe_answer *answer)
{
    *answer = {nullptr, 0};
    for (; *table; table++) {
        int64_t scratch;
        if (!takes(**table, device, desc, &scratch))
            continue;
        answer->kernel = answer->kernel ? answer->kernel : (*table)->name;
        answer->scratch_bytes = greater(answer->scratch_bytes, scratch);
    }
    return answer->kernel != nullptr;
}

template <typename Desc>
bool ask_portable(const GemmKernel<Desc> &kernel, const Device &device, const Desc &desc,
                  moe_answer *answer)
{
    int64_t scratch;
    const bool is_taken = takes(kernel, device, desc, &scratch);
    answer->kernel = answer->kernel || !is_taken ? answer->kernel : kernel.name;
    answer->scratch_bytes = greater(answer->scratch_bytes, scratch);
    return is_taken;
}

template <typename Desc>
moe_status run_first(Entries<Desc> table, const GemmKernel<Desc> *portable, moe_launch *launch,
                     const Desc &desc)
{
    int64_t scratch;
    while (*table && !(takes(**table, device_of(launch), desc, &scratch) &&
                       (!(*table)->fits || (*table)->fits(desc))))
        table++;
    const GemmKernel<Desc> *kernel = *table ? *table : portable;
    launch->kernel = kernel->name;
    return kernel->launch(launch, desc);
}

const RowGemmKernel *portable_for(const moe_row_gemm_desc &desc)
{
    return desc.head.extras & MOE_EXTRA_QUANTIZED ? portable_quant_gemv() : portable_row_gemm();
}

/* The descriptors that core falls back on when one is declined. */
moe_row_gemm_desc without_epilogue(moe_row_gemm_desc desc)
{
    if (!(desc.head.extras & epilogue_extras))
        return desc;
    desc.head.extras &= ~(epilogue_extras | MOE_EXTRA_SCALE | MOE_EXTRA_NORMALIZED);
    desc.out = moe_tensor_2d(nullptr, desc.in.dtype, desc.map.rows, width_of(desc));
    desc.z = desc.scaled_a = desc.d_scale = desc.scale = desc.a_scale = moe_tensor{};
    return desc;
}

moe_row_gemm_desc with_plan(moe_row_gemm_desc desc)
{
    desc.head.extras &= ~uint32_t(MOE_EXTRA_IDS);
    desc.map.ids = moe_tensor{};
    desc.map.offsets = moe_tensor_1d(nullptr, MOE_I32, desc.map.experts + 1);
    desc.map.row_to_slot = desc.map.slot_to_row = moe_tensor_1d(nullptr, MOE_I32, desc.map.rows);
    return desc;
}

/* Splitting off an epilogue or making a plan costs far less than losing the matrix units. */
bool port_takes_simpler(const Device &device, const moe_row_gemm_desc &desc)
{
    const auto taken = [&](const moe_row_gemm_desc &simpler) {
        moe_answer answer;
        return ask_port(port_row_gemms(), device, simpler, &answer);
    };
    return ((desc.head.extras & epilogue_extras) && taken(without_epilogue(desc))) ||
           ((desc.head.extras & MOE_EXTRA_IDS) && taken(without_epilogue(with_plan(desc))));
}

/* Whether a better kernel would take a GEMM without its epilogue, and either has no epilogues or
 * has none beside an adapter's addend. */
bool is_better_unfused(const Device &device, const moe_row_gemm_desc &desc)
{
    if (!(desc.head.extras & epilogue_extras))
        return false;
    int64_t scratch;
    for (auto table = port_row_gemms(); *table && !takes(**table, device, desc, &scratch);
         table++) {
        if ((desc.head.extras & MOE_EXTRA_ADDEND || (*table)->leaves_epilogues) &&
            takes(**table, device, without_epilogue(desc), &scratch))
            return true;
    }
    return false;
}

/* Whether the kernel that is best without an adapter would be lost by fusing it. */
bool is_better_with_addend(const Device &device, const moe_row_gemm_desc &desc)
{
    if (!(desc.head.extras & MOE_EXTRA_ADAPTER))
        return false;
    int64_t scratch;
    const moe_row_gemm_desc product = without_epilogue(desc);
    auto table = port_row_gemms();
    while (*table && !takes(**table, device, without_adapter(product), &scratch))
        table++;
    return !*table || !takes(**table, device, product, &scratch);
}

template <typename Desc>
unsigned tiers_in(Entries<Desc> table, const Device &device)
{
    unsigned tiers = 0;
    for (; *table; table++)
        tiers |= unsigned(port::runs_tier(device, (*table)->tier)) << (*table)->tier;
    return tiers;
}

} // namespace

unsigned tiers_of(const Device &device)
{
    return 1u << tier_portable | tiers_in(port_row_gemms(), device) |
           tiers_in(port_reduce_gemms(), device);
}

bool query_row_gemm(const Device &device, const moe_row_gemm_desc &desc, moe_answer *answer)
{
    if (desc.head.extras & MOE_EXTRA_FP8) /* which has no portable kernel, and needs none */
        return ask_port(port_row_gemms(), device, desc, answer);
    if (is_better_unfused(device, desc) || is_better_with_addend(device, desc) ||
        (!ask_port(port_row_gemms(), device, desc, answer) && port_takes_simpler(device, desc)))
        return false;
    /* The portable kernels can stand in for a port's with an adapter, and with codes at any number
     * of rows. */
    return ask_portable(*portable_for(desc), device, desc, answer) ||
           (answer->kernel && (desc.head.extras & (MOE_EXTRA_QUANTIZED | MOE_EXTRA_ADAPTER)));
}

bool query_reduce_gemm(const Device &device, const moe_reduce_gemm_desc &desc, moe_answer *answer)
{
    ask_port(port_reduce_gemms(), device, desc, answer);
    return ask_portable(*portable_reduce_gemm(), device, desc, answer);
}

moe_status row_gemm(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    return run_first(port_row_gemms(), portable_for(desc), launch, desc);
}

moe_status reduce_gemm(moe_launch *launch, const moe_reduce_gemm_desc &desc)
{
    return run_first(port_reduce_gemms(), portable_reduce_gemm(), launch, desc);
}

} // namespace moe
