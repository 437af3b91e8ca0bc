/* The whole CUDA driver, opened on the pretend card, and GEMMs to give it. */
#ifndef MOE_TESTS_CUDA_PRETEND_DRIVER_H
#define MOE_TESTS_CUDA_PRETEND_DRIVER_H

#include <moe/driver.h>
#include <string.h>

#include "tests/cuda/pretend_card.h"

extern "C" const moe_driver moe_driver_cuda_v1;

constexpr int experts = 128, width = 1536, depth = 2048;

inline moe_row_map plan_of(int rows)
{
    moe_row_map map = {};
    map.rows = rows;
    map.experts = experts;
    map.top_k = 1;
    map.offsets = moe_tensor_1d(on_card(2), MOE_I32, experts + 1);
    return map;
}

inline moe_row_gemm_desc product(moe_dtype dtype, bool is_transposed = false, int rows = 65536)
{
    moe_row_gemm_desc desc = {};
    desc.map = plan_of(rows);
    desc.in = moe_tensor_2d(on_card(3), dtype, rows, depth);
    desc.weight =
        is_transposed
            ? moe_tensor_transpose(moe_tensor_3d(on_card(4), dtype, experts, depth, width))
            : moe_tensor_3d(on_card(4), dtype, experts, width, depth);
    desc.out = moe_tensor_2d(on_card(5), dtype, rows, width);
    return desc;
}

inline moe_reduce_gemm_desc reduction(moe_dtype dtype, moe_dtype out_dtype)
{
    moe_reduce_gemm_desc desc = {};
    desc.map = plan_of(65536);
    desc.left = moe_tensor_2d(on_card(3), dtype, desc.map.rows, width);
    desc.right = moe_tensor_2d(on_card(4), dtype, desc.map.rows, depth);
    desc.out = moe_tensor_3d(on_card(5), out_dtype, experts, width, depth);
    return desc;
}

struct Opened {
    const moe_driver &driver = moe_driver_cuda_v1;
    moe_device_info info = {};
    moe_message why = {};
    moe_launch launch = {};

    explicit Opened(const Card &pretended, const char *tier = nullptr)
    {
        card = pretended;
        const moe_open_args args = {0, 0, tier, nullptr, &info};
        EXPECT(driver.open(&args, &launch.device, &why) == MOE_OK);
        EXPECT(card.objects == 0 && card.mode == cudaStreamCaptureModeGlobal);
        launch.stream = on_card(6);
        launch.why = &why;
    }

    ~Opened()
    {
        driver.close(launch.device);
    }

    bool has_tiers(const char *tiers) const
    {
        return strcmp(info.tiers, tiers) == 0;
    }

    /* Each runs the GEMM, and says whether that kernel took it. */
    bool runs(const char *kernel, const moe_row_gemm_desc &desc)
    {
        return runs(kernel, MOE_OP_ROW_GEMM, driver.row_gemm, desc);
    }

    bool runs(const char *kernel, const moe_reduce_gemm_desc &desc)
    {
        return runs(kernel, MOE_OP_REDUCE_GEMM, driver.reduce_gemm, desc);
    }

  private:
    template <typename Slot, typename Desc>
    bool runs(const char *kernel, moe_op op, Slot slot, const Desc &desc)
    {
        moe_answer answer;
        EXPECT(driver.query(launch.device, op, &desc.head, &answer));
        launch.scratch = {on_card(7), 0, answer.scratch_bytes};
        EXPECT(slot(&launch, &desc) == MOE_OK && card.last.stream == launch.stream);
        return strcmp(launch.kernel, kernel) == 0;
    }
};

#endif
