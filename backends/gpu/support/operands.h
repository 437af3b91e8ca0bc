/* A descriptor's tensors as a kernel sees them. An absent tensor has a null `data`. */
#ifndef MOE_GPU_SUPPORT_OPERANDS_H
#define MOE_GPU_SUPPORT_OPERANDS_H

#include "backends/common/formats/traits.h"
#include "backends/gpu/support/types.h"

namespace moe
{

inline bool present(const moe_tensor &tensor)
{
    return tensor.dtype != 0;
}

template <typename T = char>
T *data_of(const moe_tensor &tensor)
{
    if (!present(tensor))
        return nullptr;
    return reinterpret_cast<T *>(port::address(tensor.memory) + tensor.offset);
}

inline int64_t stride_bytes(const moe_tensor &tensor, int dimension)
{
    return moe_stored_stride(&tensor, dimension) * size_of(tensor.dtype);
}

/* Whether each stride is 1 along `inner`, and whole 16-byte packs elsewhere. True if absent. */
inline bool strides_in_packs(const moe_tensor &tensor, int inner)
{
    for (int d = 0; present(tensor) && d < tensor.rank; d++) {
        const bool good =
            d == inner ? tensor.stride[d] == 1 : tensor.stride[d] * size_of(tensor.dtype) % 16 == 0;
        if (!good && tensor.shape[d] > 1)
            return false;
    }
    return true;
}

/* Whether the first element lies on a 16-byte boundary. True if absent. */
inline bool starts_on_pack(const moe_tensor &tensor)
{
    return reinterpret_cast<uintptr_t>(data_of(tensor)) % 16 == 0;
}

/* Whether each of these vectors is whole packs, wherever the tensor starts. True if absent. */
inline bool vectors_in_packs(const moe_tensor &tensor)
{
    const int inner = tensor.rank - 1;
    return !present(tensor) || (strides_in_packs(tensor, inner) &&
                                tensor.shape[inner] * size_of(tensor.dtype) % 16 == 0);
}

/* Vectors of a type known when compiling. */
template <typename T>
struct Vectors {
    T *data;
    int64_t stride;

    Vectors() = default;
    Vectors(const moe_tensor &tensor) : data(data_of<T>(tensor)), stride(tensor.stride[0])
    {
    }

    __device__ T *operator[](int64_t index) const
    {
        return data + index * stride;
    }

    /* The same for an optional operand: null if it is absent. */
    __device__ T *find(int64_t index) const
    {
        return data ? data + index * stride : nullptr;
    }
};

/* Element `index` of an array of any float type. It can be fp64 only where R is. Two loads of half
 * the width take the place of a branch, in which a load would be waited for and overlap no other.
 */
template <typename R>
__device__ inline R load_float(const void *data, moe_dtype dtype, int64_t index)
{
    if constexpr (is_same<R, double>) {
        if (dtype == MOE_F64)
            return static_cast<const double *>(data)[index];
    }
    const int wide = dtype == MOE_F32;
    const uint16_t *halves = static_cast<const uint16_t *>(data) + (index << wide);
    const uint16_t low = halves[0], high = halves[wide];
    const float as_f16 = widen(f16{high});
    return dtype == MOE_F16 ? as_f16 : bit_cast<float>(uint32_t(high) << 16 | low * wide);
}

template <typename R>
__device__ inline void store_float(void *data, moe_dtype dtype, int64_t index, R value)
{
    if constexpr (is_same<R, double>) {
        if (dtype == MOE_F64) {
            static_cast<double *>(data)[index] = value;
            return;
        }
    }
    if (dtype == MOE_F32)
        static_cast<float *>(data)[index] = float(value);
    else
        static_cast<uint16_t *>(data)[index] =
            dtype == MOE_BF16 ? narrow<bf16>(value).bits : narrow<f16>(value).bits;
}

/* A tensor of rank 1 or 2, with any strides and a type known only at run time. */
struct Table {
    void *data;
    int64_t stride[2];
    moe_dtype dtype;
    int32_t columns;

    Table() = default;
    Table(const moe_tensor &tensor)
        : data(data_of(tensor)), stride{tensor.stride[0], tensor.stride[1]}, dtype(tensor.dtype),
          columns(tensor.rank > 1 ? int32_t(tensor.shape[1]) : 1)
    {
    }

    __device__ int64_t at(int64_t i, int64_t j) const
    {
        return i * stride[0] + j * stride[1];
    }

    /* Where a [T,k] table holds a slot. */
    __device__ int64_t at_slot(int slot) const
    {
        if (stride[0] == columns * stride[1])
            return slot * stride[1];
        return at(unsigned(slot) / unsigned(columns), unsigned(slot) % unsigned(columns));
    }
};

/* An "any float" operand: routing weights, a bias, a loss. */
struct Floats : Table {
    using Table::Table;

    template <typename R>
    __device__ R load(int64_t i, int64_t j) const
    {
        return load_float<R>(data, dtype, at(i, j));
    }

    template <typename R>
    __device__ void store(int64_t i, int64_t j, R value) const
    {
        store_float(data, dtype, at(i, j), value);
    }

    /* A slot's value, or `otherwise` if the operand is absent. */
    template <typename R>
    __device__ R load_slot(int slot, R otherwise) const
    {
        return data ? load_float<R>(data, dtype, at_slot(slot)) : otherwise;
    }

    template <typename R>
    __device__ void store_slot(int slot, R value) const
    {
        store_float(data, dtype, at_slot(slot), value);
    }
};

/* An int32 or int64 operand. Positions are those of `at` and `at_slot`. */
struct Integers : Table {
    using Table::Table;

    /* With no branch, as in load_float. */
    __device__ int64_t load(int64_t position) const
    {
        const int wide = dtype == MOE_I64;
        const int32_t *words = static_cast<const int32_t *>(data) + (position << wide);
        const uint32_t low = words[0], high = words[wide] >> (wide ? 0 : 31);
        return int64_t(uint64_t(high) << 32 | low);
    }

    /* The value, or -1 if it is outside [0,limit). */
    __device__ int64_t load_below(int64_t position, int64_t limit) const
    {
        const int64_t value = load(position);
        return uint64_t(value) < uint64_t(limit) ? value : -1;
    }

    __device__ void store(int64_t position, int64_t value) const
    {
        if (dtype == MOE_I64)
            static_cast<int64_t *>(data)[position] = value;
        else
            static_cast<int32_t *>(data)[position] = int32_t(value);
    }
};

/* How many of the allocated tokens are live. */
struct Tokens {
    const int32_t *live_count;
    int32_t allocated;

    Tokens() = default;
    Tokens(const moe_tensor &live_tokens, int64_t tokens)
        : live_count(data_of<int32_t>(live_tokens)), allocated(int32_t(tokens))
    {
    }

    __device__ int live() const
    {
        return live_count ? clamp(*live_count, 0, allocated) : allocated;
    }
};

} // namespace moe
#endif
