/* The row dot, where a work-group takes a slot, and the column sum, where it takes SUM_COLUMNS
 * columns of one expert. */
#include "backends/opencl/kernels/group.h"
#include "backends/opencl/kernels/row_map.h"

KERNEL(ITEMS)
void row_dot(MAP, TENSOR(left), TENSOR(right), TENSOR(addend), TENSOR(out), const int left_at,
             const int right_at)
{
    local board b;
    OPEN_MAP;
    OPEN(left);
    OPEN(right);
    OPEN(addend);
    OPEN(out);
    const int slot = group_index(), row = row_of(map, slot);
    const int one = place_of(map, left_at, row, slot);
    const int other =
        right_at == MOE_AT_EXPERT ? expert_of(map, row) : place_of(map, right_at, row, slot);
    real sum = 0;
    for (int column = item_index(); row >= 0 && column < left.columns; column += ITEMS)
        sum += load(left, at(left, one, column)) * load(right, at(right, other, column));
    sum = group_sum(&b, sum);
    if (item_index() == 0)
        store(out, at_slot(out, slot),
              row >= 0 && addend.dtype ? sum + load(addend, at_slot(addend, slot)) : sum);
}

#define LEVELS (GEMM_ITEMS / SUM_COLUMNS)

KERNEL(GEMM_ITEMS)
void column_sum(MAP, TENSOR(in), TENSOR(scale), TENSOR(out), const int in_at, const int accumulate)
{
    local real parts[LEVELS][SUM_COLUMNS];
    OPEN_MAP;
    OPEN(in);
    OPEN(scale);
    OPEN(out);
    const int tiles = (out.columns - 1) / SUM_COLUMNS + 1, expert = group_index() / tiles;
    const int level = item_index() / SUM_COLUMNS, within = item_index() % SUM_COLUMNS;
    const int column = group_index() % tiles * SUM_COLUMNS + within;
    const long end = column < out.columns ? first_row(map, expert + 1) : 0;
    const long run = MOE_RUN_TERMS * LEVELS;
    real sum = 0, part = 0;
    for (long first = first_row(map, expert); first < end; first += run) {
        for (long row = first + level; row < min(first + run, end); row += LEVELS) {
            const int slot = slot_of(map, row);
            part += load_weight(scale, slot) *
                    load(in, at(in, place_of(map, in_at, row, slot), column));
        }
        part = moe_carry(&sum, part);
    }
    parts[level][within] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (level == 0 && column < out.columns) {
        for (int i = 1; i < LEVELS; i++)
            sum += parts[i][within];
        const long to = at(out, expert, column);
        store(out, to, accumulate ? load(out, to) + sum : sum);
    }
}
