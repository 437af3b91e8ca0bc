/* The CUTLASS tier on a real card. */
#include "backends/cuda/grouped/entries.h"
#include "backends/cuda/grouped/gemm.h"
#include "backends/cuda/grouped/kernels.h"

namespace moe::grouped
{
namespace
{

/* Calls `body` with the device's GEMM, naming none that was not built. */
template <typename Body>
auto with_gemm(const Device &device, Body body)
{
    if constexpr (is_built_for(90)) {
        if (device.architecture == 90)
            return body(CutlassGemm<90>{});
    }
    return body(CutlassGemm<100>{});
}

struct Gemm {
    static constexpr int tier = port::tier_cutlass;

    static int64_t workspace_bytes(const Device &device)
    {
        return with_gemm(device,
                         [&](auto gemm) { return gemm.workspace_bytes(device.multiprocessors); });
    }

    static moe_status run(moe_launch *launch, const Problems &problems, int blocks)
    {
        return with_gemm(device_of(launch),
                         [&](auto gemm) { return gemm.run(launch, problems, blocks); });
    }

    /* A program's first call may come while it captures a graph. The default stream, cudaMalloc and
     * cudaFree could each end that capture. */
    struct Trial {
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        cudaStream_t stream = nullptr;
        void *memory = nullptr;
        bool is_pooled = true;

        port::Error begin(int64_t bytes)
        {
            (void)cudaThreadExchangeStreamCaptureMode(&mode);
            port::Error error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
            if (error == cudaSuccess)
                error = cudaMallocAsync(&memory, size_t(bytes), stream);
            is_pooled = error != cudaErrorNotSupported; /* a virtual card may have no pool */
            if (!is_pooled)
                (void)cudaGetLastError();
            return is_pooled ? error : port::allocate(&memory, bytes);
        }

        void end()
        {
            if (memory) {
                (void)(is_pooled ? cudaFreeAsync(memory, stream) : port::release(memory));
                (void)cudaStreamSynchronize(stream);
            }
            if (stream)
                (void)cudaStreamDestroy(stream);
            (void)cudaThreadExchangeStreamCaptureMode(&mode);
            (void)cudaGetLastError(); /* or CUTLASS would take it for its next launch's */
        }
    };
};

} // namespace

const RowGemmKernel row_gemm = row_entry<Gemm>();
const ReduceGemmKernel reduce_gemm = reduce_entry<Gemm>();

} // namespace moe::grouped
