/* The activation, where a work-group takes one segment of a row, and its gradient, where it takes a
 * whole row so that it can sum d_scale. */
#include "backends/opencl/kernels/group.h"
#include "backends/opencl/kernels/row_map.h"

#define ACT                                                                                        \
    const int function, const int gating, const real alpha, const real limit, const real up_offset

/* The columns of z that hold the gate and the up behind one column of the activation. */
FUNCTION int2 pair_of(int gating, int column, int width)
{
    return gating == MOE_GATE_INTERLEAVED ? (int2)(2 * column, 2 * column + 1)
                                          : (int2)(column, width + column);
}

FUNCTION real activate(ACT, tensor z, int row, int2 pair, real *by_gate, real *by_up)
{
    const real gate = load(z, at(z, row, pair.x));
    if (gating == MOE_GATE_NONE)
        return moe_function_value(function, alpha, gate, by_gate);
    return moe_gated_value(function, alpha, limit, up_offset, gate, load(z, at(z, row, pair.y)),
                           by_gate, by_up);
}

KERNEL(ITEMS) void activation(MAP, TENSOR(z), TENSOR(a), ACT)
{
    OPEN_MAP;
    OPEN(z);
    OPEN(a);
    int column, end;
    const int row = find_segment(a.columns, &column, &end);
    if (!row_exists(map, row))
        return;
    for (; column < end; column += ITEMS) {
        real by_gate, by_up;
        store(a, at(a, row, column),
              activate(function, gating, alpha, limit, up_offset, z, row,
                       pair_of(gating, column, a.columns), &by_gate, &by_up));
    }
}

KERNEL(ITEMS)
void activation_grad(MAP, TENSOR(z), TENSOR(d_a), TENSOR(scale), TENSOR(d_z), TENSOR(scaled_a),
                     TENSOR(d_scale), ACT)
{
    local board b;
    OPEN_MAP;
    OPEN(z);
    OPEN(d_a);
    OPEN(scale);
    OPEN(d_z);
    OPEN(scaled_a);
    OPEN(d_scale);
    const int row = group_index();
    const bool exists = row_exists(map, row);
    const int slot = exists ? slot_of(map, row) : 0;
    const real weight = exists ? load_weight(scale, slot) : 0;
    real sum = 0;
    for (int column = item_index(); exists && column < d_a.columns; column += ITEMS) {
        const int2 pair = pair_of(gating, column, d_a.columns);
        const real gradient = load(d_a, at(d_a, row, column));
        real by_gate, by_up = 0;
        const real a =
            activate(function, gating, alpha, limit, up_offset, z, row, pair, &by_gate, &by_up);
        sum += gradient * a;
        if (d_z.dtype)
            store(d_z, at(d_z, row, pair.x), weight * gradient * by_gate);
        if (d_z.dtype && gating != MOE_GATE_NONE)
            store(d_z, at(d_z, row, pair.y), weight * gradient * by_up);
        if (scaled_a.dtype)
            store(scaled_a, at(scaled_a, row, column), weight * a);
    }
    sum = group_sum(&b, sum);
    if (d_scale.dtype && item_index() == 0) {
        if (exists)
            store(d_scale, at_slot(d_scale, slot), sum);
        if (row_of(map, row) < 0) /* the group also answers for the slot with its row's number */
            store(d_scale, at_slot(d_scale, row), 0);
    }
}
