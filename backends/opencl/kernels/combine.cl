/* Combine and its backward. */
#include "backends/opencl/kernels/group.h"
#include "backends/opencl/kernels/quad.h"
#include "backends/opencl/kernels/row_map.h"

#define OWN (SEGMENT / ITEMS)
#define IN_FLIGHT 4

/* Adds the item's columns of one vector's segment to its sums. */
FUNCTION void add_segment(real *sums, tensor from, long vector, int column, int end, real weight)
{
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (column + i * ITEMS < end)
            sums[i] += weight * load(from, at(from, vector, column + i * ITEMS));
    }
}

FUNCTION void store_segment(tensor to, long vector, int column, int end, const real *sums)
{
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (column + i * ITEMS < end)
            store(to, at(to, vector, column + i * ITEMS), sums[i]);
    }
}

/* A work-group makes one segment of one token. It looks its slots up together, so that no load of a
 * row waits for an index. */
KERNEL(ITEMS)
void combine(TENSOR(rows), TENSOR(index), TENSOR(weights), TENSOR(addend), TENSOR(live_tokens),
             TENSOR(y), const int tokens, const long limit, const int by_slot)
{
    local long slot_rows[ITEMS];
    local real slot_weights[ITEMS];
    OPEN(rows);
    OPEN(index);
    OPEN(weights);
    OPEN(addend);
    OPEN(live_tokens);
    OPEN(y);
    int column, end;
    const int token = find_segment(y.columns, &column, &end);
    const bool live = token < count_live(live_tokens, tokens);
    real sums[OWN] = {0};
    for (int first = 0; first < index.columns; first += ITEMS) {
        const int count = live ? min(ITEMS, index.columns - first) : 0;
        if (item_index() < count) {
            const int slot = token * index.columns + first + item_index();
            const long row = load_below(index, at_slot(index, slot), limit);
            const real weight = load_weight(weights, slot);
            slot_rows[item_index()] = by_slot ? slot : row;
            slot_weights[item_index()] = row < 0 ? 0 : weight;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int j = 0; j < count; j += IN_FLIGHT) {
            storage loaded[IN_FLIGHT * OWN];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * OWN; i++) {
                const int slot = j + i / OWN, own = column + i % OWN * ITEMS;
                loaded[i] = 0;
                if (slot < count && slot_weights[slot] != 0 && own < end)
                    loaded[i] = elements(rows)[slot_rows[slot] * rows.stride[0] + own];
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * OWN; i++)
                sums[i % OWN] +=
                    slot_weights[min(j + i / OWN, count - 1)] * widen((quad)loaded[i]).x;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (live && addend.dtype)
        add_segment(sums, addend, token, column, end, 1);
    store_segment(y, token, column, end, sums);
}

/* A work-group takes a slot. It writes `d_rows` only where rows are promised to be distinct. */
KERNEL(ITEMS)
void slot_grads(TENSOR(rows), TENSOR(index), TENSOR(weights), TENSOR(d_y), TENSOR(d_rows),
                TENSOR(d_weights), TENSOR(product), const long row_count)
{
    local board b;
    OPEN(rows);
    OPEN(index);
    OPEN(weights);
    OPEN(d_y);
    OPEN(d_rows);
    OPEN(d_weights);
    OPEN(product);
    const int slot = group_index(), token = slot / index.columns, j = slot % index.columns;
    const long row = load_below(index, at(index, token, j), row_count);
    const real weight = load_weight(weights, slot);
    const bool reads_row = row >= 0 && (d_weights.dtype || product.dtype);
    real sum = 0;
    for (int column = item_index(); column < d_y.columns; column += ITEMS) {
        const real gradient = row < 0 ? 0 : load(d_y, at(d_y, token, column));
        const real value = reads_row ? load(rows, at(rows, row, column)) : 0;
        sum += gradient * value;
        if (d_rows.dtype && row >= 0 && weight != 0)
            store(d_rows, at(d_rows, row, column), weight * gradient);
        if (product.dtype)
            store(product, at(product, token, j) + column, gradient * value);
    }
    sum = group_sum(&b, sum);
    if (d_weights.dtype && item_index() == 0)
        store(d_weights, at(d_weights, token, j), sum);
}

/* Where rows may repeat: `map` is the slots sorted by their index, so each row is an "expert". */
KERNEL(ITEMS) void row_grads(MAP, TENSOR(weights), TENSOR(d_y), TENSOR(d_rows))
{
    OPEN_MAP;
    OPEN(weights);
    OPEN(d_y);
    OPEN(d_rows);
    int column, end;
    const int row = find_segment(d_y.columns, &column, &end);
    real sums[OWN] = {0}, run[OWN] = {0};
    for (int i = first_row(map, row); i < first_row(map, row + 1); i++) {
        const int slot = slot_of(map, i);
        const real weight = load_weight(weights, slot);
        if (weight != 0)
            add_segment(run, d_y, slot / map.top_k, column, end, weight);
        for (int j = 0; j < OWN; j++)
            run[j] = moe_carry(&sums[j], run[j]);
    }
    store_segment(d_rows, row, column, end, sums);
}
