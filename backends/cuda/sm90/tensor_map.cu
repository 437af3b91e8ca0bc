#include "backends/cuda/sm90/tensor_map.h"

namespace moe::sm90
{
namespace
{

using Encode = decltype(&cuTensorMapEncodeTiled);

/* Asking the runtime for it spares the module a link to libcuda. */
Encode find_encode()
{
    static void *found;
    void *function = __atomic_load_n(&found, __ATOMIC_RELAXED);
    if (!function) {
#if CUDART_VERSION >= 12050
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0);
#else
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, 0);
#endif
        __atomic_store_n(&found, function, __ATOMIC_RELAXED);
    }
    return reinterpret_cast<Encode>(function);
}

} // namespace

bool can_map(const moe_tensor &tensor)
{
    constexpr int64_t longest_stride = int64_t(1) << 37;
    for (int d = 0; d < tensor.rank - 1; d++) {
        if (tensor.shape[d] > 1 && (tensor.stride[d] <= 0 || tensor.stride[d] > longest_stride))
            return false;
    }
    return strides_in_packs(tensor, tensor.rank - 1);
}

moe_status map_boxes(moe_launch *launch, const moe_tensor &tensor, CUtensorMap *map,
                     int line_length, int lines)
{
    const int size = size_of(tensor.dtype);
    const CUtensorMapSwizzle swizzle = line_length * size == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                       : line_length * size == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                  : CU_TENSOR_MAP_SWIZZLE_32B;
    cuuint64_t lengths[3] = {1, 1, 1};
    cuuint64_t strides[3] = {16, 16, 16}; /* any legal stride will do for a length of one */
    for (int i = 0; i < tensor.rank; i++) {
        const int d = tensor.rank - 1 - i;
        lengths[i] = cuuint64_t(tensor.shape[d]);
        if (lengths[i] > 1)
            strides[i] = cuuint64_t(tensor.stride[d] * size);
    }
    const cuuint32_t extent[3] = {cuuint32_t(line_length), cuuint32_t(lines), 1};
    const cuuint32_t steps[3] = {1, 1, 1};
    const CUtensorMapDataType type = tensor.dtype == MOE_BF16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                     : size == 4              ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                     : size == 2              ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                              : CU_TENSOR_MAP_DATA_TYPE_UINT8;
    const Encode encode = find_encode();
    const auto run = [&] {
        return encode(map, type, 3, data_of(tensor), lengths, strides + 1, extent, steps,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    CUresult result = encode ? run() : CUDA_ERROR_NOT_FOUND;
    /* A thread that has launched nothing yet has no context. */
    if (result == CUDA_ERROR_INVALID_CONTEXT &&
        cudaSetDevice(device_of(launch).index) == cudaSuccess)
        result = run();
    if (result == CUDA_SUCCESS)
        return MOE_OK;
    snprintf(launch->why->text, sizeof launch->why->text, "cuTensorMapEncodeTiled gave error %d",
             int(result));
    return MOE_ERROR_DEVICE;
}

} // namespace moe::sm90
