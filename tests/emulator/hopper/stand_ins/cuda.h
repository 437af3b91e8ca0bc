/* What the Hopper tier uses of CUDA's own headers. This folder comes first in the emulator's
 * include path, so its files stand in for those of the same names. */
#ifndef MOE_EMULATOR_CUDA_H
#define MOE_EMULATOR_CUDA_H

#include "tests/emulator/hopper/copy_engine.h"
#include "tests/emulator/isa.h"

struct alignas(8) int2 {
    int x, y;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) int4 {
    int x, y, z, w;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

/* NOLINTBEGIN(bugprone-reserved-identifier): these are the dialect's own names */
#define __grid_constant__
#define __byte_perm moe::emulator::Sm80Isa::permute_bytes
#define __float_as_uint moe::bit_cast<uint32_t, float>
#define __uint_as_float moe::bit_cast<float, uint32_t>
#define __ldg(address) (*(address))
#define __syncwarp() moe::emulator::Exchange<int>(0, __LINE__)
#define __shfl_up_sync(mask, value, distance)                                                      \
    moe::port::shuffle(value, moe::emulator::lane() -                                              \
                                  (moe::emulator::lane() < (distance) ? 0 : (distance)))
/* NOLINTEND(bugprone-reserved-identifier) */

#define CUDART_VERSION 13000

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
using CUtensorMap = moe::emulator::TensorMap;

enum { cudaSuccess };
enum CUresult {
    CUDA_SUCCESS,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_INVALID_CONTEXT,
    CUDA_ERROR_NOT_FOUND
};
enum CUtensorMapDataType {
    CU_TENSOR_MAP_DATA_TYPE_UINT8,
    CU_TENSOR_MAP_DATA_TYPE_UINT16,
    CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    CU_TENSOR_MAP_DATA_TYPE_FLOAT32
};
enum CUtensorMapSwizzle {
    CU_TENSOR_MAP_SWIZZLE_32B = 32,
    CU_TENSOR_MAP_SWIZZLE_64B = 64,
    CU_TENSOR_MAP_SWIZZLE_128B = 128
};
enum {
    CU_TENSOR_MAP_INTERLEAVE_NONE,
    CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
};

inline CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, unsigned rank,
                                       void *data, const uint64_t *lengths, const uint64_t *strides,
                                       const uint32_t *extent, const uint32_t *, int,
                                       CUtensorMapSwizzle swizzle, int, int)
{
    const int size = type == CU_TENSOR_MAP_DATA_TYPE_UINT8     ? 1
                     : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4
                                                               : 2;
    *map = {static_cast<char *>(data),
            {int64_t(lengths[0]), int64_t(lengths[1]), int64_t(lengths[2])},
            {size, int64_t(strides[0]), int64_t(strides[1])},
            int(extent[0]) * size,
            int(extent[1]),
            type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32};
    return rank == 3 && extent[2] == 1 && map->line_bytes == swizzle && map->is_legal()
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_VALUE;
}

inline void cudaGetDriverEntryPointByVersion(const char *, void **function, int, int)
{
    *function = reinterpret_cast<void *>(cuTensorMapEncodeTiled);
}

inline int cudaSetDevice(int)
{
    return cudaSuccess;
}

#endif
