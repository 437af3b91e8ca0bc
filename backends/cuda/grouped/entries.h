/* The tier's table entries, and what it must prove before it is used: that each of its GEMM's
 * kernels gives the portable kernel's bits, with partial tiles, empty experts and rows that belong
 * to none.
 *
 * For this a Gemm also has a Trial: the `stream` and `memory` that `begin(bytes)` finds, until
 * `end()`. */
#ifndef MOE_CUDA_GROUPED_ENTRIES_H
#define MOE_CUDA_GROUPED_ENTRIES_H

#include <initializer_list>
#include <stdlib.h>
#include <string.h>

#include "backends/cuda/grouped/tier.h"

namespace moe::grouped
{

/* After a failure or a wrong result, each further step does nothing. */
template <typename Gemm>
class Check
{
  public:
    static moe_status run(Device *device, bool log, moe_message *why)
    {
        Check own(*device, why);
        if (!own.host) {
            snprintf(why->text, sizeof why->text, "out of host memory");
            return MOE_ERROR_MEMORY;
        }
        own.run_all();
        free(own.host);
        if (own.status != MOE_OK || own.is_right)
            return own.status;
        device->tiers &= ~(1u << Gemm::tier);
        if (log)
            fprintf(stderr, "libmoe: " MOE_PORT_NAME ": %s, so its tier is not used\n", why->text);
        return MOE_OK;
    }

  private:
    static constexpr int experts = 4, rows = 304, width = tile_side + 8, depth = 136;
    static constexpr int words = experts * width * depth * 2;

    /* There is one on the host, and one on the device ahead of the scratch. */
    struct alignas(MOE_BUFFER_ALIGNMENT) Arena {
        uint16_t values[words], out[words], expected[words];
        int32_t offsets[experts + 1];
        float factors[experts];
    };

    Device device;
    moe_launch launch = {};
    typename Gemm::Trial trial = {};
    Arena *const host = static_cast<Arena *>(aligned_alloc(alignof(Arena), sizeof(Arena)));
    moe_status status = MOE_OK;
    bool is_right = true;

    Check(const Device &checked, moe_message *why) : device(checked)
    {
        launch.device = &device;
        launch.why = why;
    }

    void run_all()
    {
        const int64_t scratch_bytes = Gemm::workspace_bytes(device) + 4 * MOE_BUFFER_ALIGNMENT;
        call(trial.begin(sizeof(Arena) + scratch_bytes));
        launch.stream = trial.stream;
        launch.scratch = {trial.memory, sizeof(Arena), scratch_bytes};
        fill_inputs();
        const int all = device.multiprocessors;
        for (const moe_dtype dtype : {MOE_BF16, MOE_F16}) {
            for (const bool adds : {false, true}) {
                /* With one pair of blocks, each goes from one expert to the next. */
                device.multiprocessors = adds == (dtype == MOE_F16) ? 2 : all;
                check_rows(dtype, adds);
                check_reduction(dtype, dtype, adds);
                check_reduction(dtype, MOE_F32, adds);
            }
        }
        trial.end();
    }

    /* The values are small whole numbers in fp16 and in bf16, so sums are exact in any order. */
    void fill_inputs()
    {
        const uint16_t choices[] = {0x4000, 0xc000, 0x4200, 0xc200};
        uint32_t state = 1;
        for (uint16_t &value : host->values)
            value = choices[(state = state * 69069 + 1) >> 30];
        const int32_t offsets[experts + 1] = {2, 2, tile_side + 5, tile_side + 5, rows - 3};
        memcpy(host->offsets, offsets, sizeof offsets);
        for (int expert = 0; expert < experts; expert++)
            host->factors[expert] = 1.0f / float(1 << expert);
    }

    bool goes_on() const
    {
        return status == MOE_OK && is_right;
    }

    void call(port::Error error)
    {
        status = status == MOE_OK ? check(error, "checking the device", launch.why) : status;
    }

    moe_tensor at(size_t offset, moe_tensor tensor) const
    {
        tensor.memory = trial.memory;
        tensor.offset = int64_t(offset);
        return tensor;
    }

    /* Each `skipped` gives other values. */
    moe_tensor values(moe_tensor tensor, int skipped) const
    {
        return at(offsetof(Arena, values) + size_t(skipped) * MOE_BUFFER_ALIGNMENT, tensor);
    }

    moe_row_map map() const
    {
        moe_row_map planned = {};
        planned.rows = rows;
        planned.experts = experts;
        planned.top_k = 1;
        planned.offsets =
            at(offsetof(Arena, offsets), moe_tensor_1d(nullptr, MOE_I32, experts + 1));
        return planned;
    }

    void check_rows(moe_dtype dtype, bool adds)
    {
        moe_row_gemm_desc desc = {};
        desc.map = map();
        desc.in = values(moe_tensor_2d(nullptr, dtype, rows, depth), 1);
        desc.out = moe_tensor_2d(nullptr, dtype, rows, width);
        desc.head.extras = adds ? MOE_EXTRA_ADDEND : 0;
        desc.addend = adds ? values(desc.out, 2) : moe_tensor{};
        desc.weight = values(moe_tensor_3d(nullptr, dtype, experts, width, depth), 3);
        compare("cutlass/row_gemm", portable_row_gemm(), desc);
        desc.weight =
            values(moe_tensor_transpose(moe_tensor_3d(nullptr, dtype, experts, depth, width)), 3);
        compare("cutlass/row_gemm", portable_row_gemm(), desc);
    }

    void check_reduction(moe_dtype dtype, moe_dtype out_dtype, bool adds)
    {
        moe_reduce_gemm_desc desc = {};
        desc.map = map();
        desc.accumulate = adds;
        desc.left = values(moe_tensor_2d(nullptr, dtype, rows, width), 1);
        desc.right = values(moe_tensor_2d(nullptr, dtype, rows, depth), 2);
        desc.out = moe_tensor_3d(nullptr, out_dtype, experts, width, depth);
        if (dtype == MOE_F16) {
            desc.head.extras = MOE_EXTRA_NORMALIZED;
            desc.factors = at(offsetof(Arena, factors), moe_tensor_1d(nullptr, MOE_F32, experts));
        }
        compare("cutlass/reduce_gemm", portable_reduce_gemm(), desc);
    }

    /* Both outputs start out the same, so what must be left alone is compared too. */
    template <typename Desc>
    void compare(const char *name, const GemmKernel<Desc> *portable, Desc desc)
    {
        if (!goes_on())
            return;
        char *const arena = port::address(trial.memory);
        memcpy(host->out, host->values, sizeof host->out);
        memcpy(host->expected, host->values, sizeof host->expected);
        call(port::upload(arena, host, sizeof *host, launch.stream));
        launch.kernel = portable->name;
        desc.out = at(offsetof(Arena, expected), desc.out);
        status = status == MOE_OK ? portable->launch(&launch, desc) : status;
        /* A GEMM that will not even start costs its tier, and not the device. */
        launch.kernel = name;
        desc.out = at(offsetof(Arena, out), desc.out);
        is_right = status != MOE_OK || Tier<Gemm>::launch(&launch, desc) == MOE_OK;
        call(port::download(host, arena, sizeof *host, launch.stream));
        call(port::synchronize(launch.stream));
        if (!goes_on() || memcmp(host->out, host->expected, sizeof host->out) == 0)
            return;
        is_right = false;
        snprintf(launch.why->text, sizeof launch.why->text, "%s differs from %s", name,
                 portable->name);
    }
};

template <typename Gemm>
constexpr RowGemmKernel row_entry()
{
    return {"cutlass/row_gemm",      Gemm::tier,         Tier<Gemm>::accepts,
            operands_start_on_packs, Tier<Gemm>::launch, /*leaves_epilogues=*/true,
            Check<Gemm>::run};
}

template <typename Gemm>
constexpr ReduceGemmKernel reduce_entry()
{
    return {"cutlass/reduce_gemm", Gemm::tier, Tier<Gemm>::accepts, Tier<Gemm>::fits,
            Tier<Gemm>::launch};
}

} // namespace moe::grouped
#endif
