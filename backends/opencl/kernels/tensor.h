/* What every program starts from: the real type, and tensors of any type. The host defines
 * moe.h's enumerators, and STORAGE as the dtype that the program is built for. */
#ifndef MOE_OPENCL_TENSOR_H
#define MOE_OPENCL_TENSOR_H

#if STORAGE == MOE_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real;
typedef double4 real4;
#else
typedef float real;
typedef float4 real4;
#endif

#define FUNCTION static inline __attribute__((always_inline))
#define GEMM_ITEMS (NARROW ? ITEMS : WIDE_ITEMS)
#define KERNEL(items) kernel __attribute__((reqd_work_group_size(items, 1, 1)))

typedef real moe_real;
#define MOE_MATHS FUNCTION
#include "backends/common/maths.h"
#include "backends/opencl/shared.h"

typedef struct tensor {
    global char *data;
    long stride[3];
    int dtype;
    int columns;
} tensor;

/* A kernel declares TENSOR(x) among its parameters, and OPEN(x) then makes the tensor x. */
#define TENSOR(name) global char *name##_memory, const layout name##_layout
#define OPEN(name) const tensor name = tensor_of(name##_memory, name##_layout)

FUNCTION tensor tensor_of(global char *memory, layout l)
{
    const tensor t = {
        memory + l.offset, {l.stride[0], l.stride[1], l.stride[2]}, l.dtype, l.columns};
    return t;
}

FUNCTION int item_index(void)
{
    return (int)get_local_id(0);
}

FUNCTION int group_index(void)
{
    return (int)get_group_id(0);
}

FUNCTION long at(tensor t, long i, long j)
{
    return i * t.stride[0] + j * t.stride[1];
}

/* Where a [T,k] tensor holds a slot. */
FUNCTION long at_slot(tensor t, int slot)
{
    return at(t, slot / t.columns, slot % t.columns);
}

FUNCTION real load(tensor t, long index)
{
#if STORAGE == MOE_F64
    if (t.dtype == MOE_F64)
        return ((global double *)t.data)[index];
#endif
    if (t.dtype == MOE_F32)
        return ((global float *)t.data)[index];
    if (t.dtype == MOE_BF16)
        return as_float((uint)((global ushort *)t.data)[index] << 16);
    return vload_half(index, (global half *)t.data);
}

FUNCTION void store(tensor t, long index, real value)
{
#if STORAGE == MOE_F64
    if (t.dtype == MOE_F64) {
        ((global double *)t.data)[index] = value;
        return;
    }
#endif
    const uint bits = as_uint((float)value);
    if (t.dtype == MOE_F32)
        ((global uint *)t.data)[index] = bits;
    else if (t.dtype == MOE_BF16)
        ((global ushort *)t.data)[index] =
            value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    else
        vstore_half_rte((float)value, index, (global half *)t.data);
}

/* An element of an optional operand, or 0. */
FUNCTION real load_optional(tensor t, long i, long j)
{
    return t.dtype ? load(t, at(t, i, j)) : 0;
}

/* A slot's optional weight, or 1. */
FUNCTION real load_weight(tensor t, int slot)
{
    return t.dtype ? load(t, at_slot(t, slot)) : 1;
}

/* An integer, or the bits of any other type. */
FUNCTION long load_integer(tensor t, long index)
{
    if (t.dtype == MOE_I64 || t.dtype == MOE_F64)
        return ((global long *)t.data)[index];
    if (t.dtype == MOE_I32 || t.dtype == MOE_F32)
        return ((global int *)t.data)[index];
    return ((global short *)t.data)[index];
}

FUNCTION void store_integer(tensor t, long index, long value)
{
    if (t.dtype == MOE_I64 || t.dtype == MOE_F64)
        ((global long *)t.data)[index] = value;
    else if (t.dtype == MOE_I32 || t.dtype == MOE_F32)
        ((global int *)t.data)[index] = (int)value;
    else
        ((global short *)t.data)[index] = (short)value;
}

/* An id or an index, or -1 if it is outside [0,limit). */
FUNCTION long load_below(tensor t, long index, long limit)
{
    const long value = load_integer(t, index);
    return value >= 0 && value < limit ? value : -1;
}

/* A dense int32 tensor. */
FUNCTION global int *ints(tensor t)
{
    return (global int *)t.data;
}

FUNCTION int count_live(tensor live_tokens, int tokens)
{
    return live_tokens.dtype ? clamp(*ints(live_tokens), 0, tokens) : tokens;
}

/* The vector of this group's segment, and in *column the item's first column. Its others follow
 * ITEMS apart, up to *end. */
FUNCTION int find_segment(int width, int *column, int *end)
{
    const int segments = (width - 1) / SEGMENT + 1, first = group_index() % segments * SEGMENT;
    *column = first + item_index();
    *end = first + min(SEGMENT, width - first);
    return group_index() / segments;
}

#endif
