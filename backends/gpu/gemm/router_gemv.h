/* The row GEMM of a few tokens with one small matrix, as a router's is. Its time is all latency, so
 * a block takes one output of one token, and its threads ask for the whole line at once. */
#ifndef MOE_GPU_GEMM_ROUTER_GEMV_H
#define MOE_GPU_GEMM_ROUTER_GEMV_H

#include "backends/gpu/gemm/row_tile.h"
#include "backends/gpu/support/chunk.h"

namespace moe
{

template <typename T>
struct RouterGemvParams {
    Vectors<T> in;
    Weight<T> weight;
    Floats bias, out;
    int depth;
};

constexpr int router_gemv_threads = 256;

template <typename T>
__global__ void __launch_bounds__(router_gemv_threads)
    router_gemv_kernel(const RouterGemvParams<T> p)
{
    constexpr int in_flight = 4, step = router_gemv_threads * chunk_size;
    const T *in = p.in[blockIdx.y], *line = p.weight.data + blockIdx.x * p.weight.stride[1];
    port::enter_kernel();
    float sum = p.bias.data && threadIdx.x == 0 ? p.bias.template load<float>(0, blockIdx.x) : 0;
    for (int first = threadIdx.x * chunk_size; first < p.depth; first += in_flight * step) {
        StoredChunk<T> weights[in_flight] = {}, inputs[in_flight] = {};
#pragma unroll
        for (int i = 0; i < in_flight; i++) {
            if (first + i * step < p.depth) {
                weights[i] = fetch_chunk<true>(line + first + i * step, chunk_size);
                inputs[i] = fetch_chunk<true>(in + first + i * step, chunk_size);
            }
        }
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            sum = weights[i].widened().dot(inputs[i].widened(), sum);
    }
    sum = block_sum<router_gemv_threads>(sum);
    if (threadIdx.x == 0)
        p.out.store(blockIdx.y, blockIdx.x, sum);
}

struct RouterGemv {
    static constexpr RowGemmKernel entry(const char *name, int tier)
    {
        return {name, tier, accepts, operands_start_on_packs, launch};
    }

  private:
    /* All of its blocks must be able to run at once. */
    static bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *)
    {
        return !(desc.head.extras & ~uint32_t(MOE_EXTRA_BIAS)) && !present(desc.map.offsets) &&
               !(desc.head.flags & MOE_BATCH_INVARIANT) && size_of(desc.in.dtype) == 2 &&
               desc.weight.dtype == desc.in.dtype && vectors_in_packs(desc.in) &&
               vectors_in_packs(desc.weight) && desc.weight.shape[2] < 1 << 28 &&
               desc.map.rows * desc.weight.shape[1] <= int64_t(8) * device.multiprocessors;
    }

    static moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
    {
        return with_16_bit_type(desc.in.dtype, [&](auto type) {
            using T = decltype(type);
            const RouterGemvParams<T> params = {desc.in, desc.weight, desc.bias, desc.out,
                                                int(desc.weight.shape[2])};
            return enqueue(call, router_gemv_kernel<T>,
                           {desc.weight.shape[1], router_gemv_threads, 0, int(desc.map.rows)},
                           params);
        });
    }
};

} // namespace moe
#endif
