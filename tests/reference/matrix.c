/* The little linear algebra that the oracle is written in. */
#include "reference.h"

/* Smaller loops are not worth waking threads for. */
enum { THREADED_WORK = 1 << 17 };

ref_matrix ref_zeros(int64_t rows, int64_t columns)
{
    double *memory = ref_allocate(2 * rows * columns * (int64_t)sizeof(double));
    return (ref_matrix){rows, columns, memory, memory + rows * columns};
}

ref_matrix ref_constant(int64_t rows, int64_t columns, double value)
{
    const ref_matrix m = ref_zeros(rows, columns);
    for (int64_t i = 0; i < rows * columns; i++)
        ref_put(m, 0, i, value);
    return m;
}

ref_matrix ref_load(moe_tensor tensor)
{
    if (!tensor.dtype)
        return (ref_matrix){0};
    const moe_tensor t = ref_as_3d(tensor);
    const ref_matrix m = ref_zeros(t.shape[0] * t.shape[1], t.shape[2]);
#pragma omp parallel for if (m.rows * m.columns > THREADED_WORK)
    for (int64_t r = 0; r < m.rows; r++) {
        const int64_t first = r / t.shape[1] * t.stride[0] + r % t.shape[1] * t.stride[1];
        for (int64_t c = 0; c < m.columns; c++)
            ref_put(m, r, c, ref_get(&t, first + c * t.stride[2]));
    }
    return tensor.rank == 3 ? ref_reshape(m, t.shape[0], t.shape[1] * t.shape[2]) : m;
}

void ref_store(moe_tensor tensor, ref_matrix m)
{
    const moe_tensor t = ref_as_3d(tensor);
    for (int64_t r = 0; r < t.shape[0] * t.shape[1]; r++) {
        const int64_t first = r / t.shape[1] * t.stride[0] + r % t.shape[1] * t.stride[1];
        for (int64_t c = 0; c < t.shape[2]; c++)
            ref_set(&t, first + c * t.stride[2], m.value[r * t.shape[2] + c]);
    }
}

ref_matrix ref_reshape(ref_matrix m, int64_t rows, int64_t columns)
{
    return (ref_matrix){rows, columns, m.value, m.square};
}

ref_matrix ref_transpose(ref_matrix m)
{
    const ref_matrix out = ref_zeros(m.columns, m.rows);
#pragma omp parallel for if (m.rows * m.columns > THREADED_WORK)
    for (int64_t c = 0; c < m.columns; c++)
        for (int64_t r = 0; r < m.rows; r++)
            ref_add_term(out, c * m.rows + r, 1, m, r * m.columns + c);
    return out;
}

/* The suite's time is spent here, so it makes eight sums side by side. */
static inline double dot(const double *a, const double *b, int64_t length)
{
    typedef double pair __attribute__((vector_size(16), aligned(8), may_alias));
    pair part[4] = {{0}};
    int64_t i = 0;
    for (; i + 8 <= length; i += 8)
        for (int j = 0; j < 4; j++)
            part[j] += ((const pair *)(a + i))[j] * ((const pair *)(b + i))[j];
    const pair total = (part[0] + part[1]) + (part[2] + part[3]);
    double sum = total[0] + total[1];
    for (; i < length; i++)
        sum += a[i] * b[i];
    return sum;
}

static void put_dot(ref_matrix out, int64_t at, ref_matrix a, int64_t i, ref_matrix b, int64_t j)
{
    const int64_t length = a.columns;
    out.value[at] = dot(a.value + i * length, b.value + j * length, length);
    out.square[at] = dot(a.square + i * length, b.square + j * length, length);
}

ref_matrix ref_product(ref_matrix a, ref_matrix b)
{
    const ref_matrix out = ref_zeros(a.rows, b.rows);
#pragma omp parallel for collapse(2) if (a.rows * b.rows * a.columns > THREADED_WORK)
    for (int64_t j = 0; j < b.rows; j++)
        for (int64_t i = 0; i < a.rows; i++)
            put_dot(out, i * b.rows + j, a, i, b, j);
    return out;
}

ref_matrix ref_row_dots(ref_matrix a, ref_matrix b)
{
    const ref_matrix out = ref_zeros(a.rows, 1);
    for (int64_t r = 0; r < a.rows; r++)
        put_dot(out, r, a, r, b, r);
    return out;
}

ref_matrix ref_times(ref_matrix a, ref_matrix b)
{
    const ref_matrix out = ref_zeros(a.rows, a.columns);
#pragma omp parallel for if (a.rows * a.columns > THREADED_WORK)
    for (int64_t r = 0; r < a.rows; r++)
        for (int64_t c = 0; c < a.columns; c++) {
            const int64_t at = r * a.columns + c;
            const int64_t other = b.columns == 1 ? r : at;
            out.value[at] = a.value[at] * b.value[other];
            out.square[at] = a.square[at] * b.square[other];
        }
    return out;
}

ref_matrix ref_rounded(ref_matrix m, moe_dtype dtype)
{
    for (int64_t i = 0; i < m.rows * m.columns; i++)
        m.value[i] = ref_round(dtype, m.value[i]);
    return m;
}

void ref_add(ref_matrix to, ref_matrix from)
{
    for (int64_t i = 0; i < from.rows * from.columns; i++)
        ref_add_term(to, i, 1, from, i);
}

ref_matrix ref_take_rows(ref_matrix from, const int64_t *index, int64_t count)
{
    const ref_matrix out = ref_zeros(count, from.columns);
#pragma omp parallel for if (count * from.columns > THREADED_WORK)
    for (int64_t r = 0; r < count; r++)
        for (int64_t c = 0; c < from.columns; c++)
            ref_add_term(out, r * from.columns + c, 1, from, index[r] * from.columns + c);
    return out;
}

void ref_add_rows(ref_matrix to, const int64_t *index, ref_matrix from)
{
    for (int64_t r = 0; r < from.rows; r++)
        for (int64_t c = 0; c < from.columns; c++)
            ref_add_term(to, index[r] * from.columns + c, 1, from, r * from.columns + c);
}
