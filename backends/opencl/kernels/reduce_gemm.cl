/* The reduce GEMM on the tiles of tile.h. A work-group owns one tile of one expert's output and
 * walks that expert's rows, gathering both operands. */
#include "backends/opencl/kernels/row_map.h"
#include "backends/opencl/kernels/tile.h"

typedef struct operand {
    global const storage *data; /* at the item's first column */
    long stride;
    int columns; /* from that on */
    int place;
} operand;

struct operands {
    row_map map;
    operand left, right;
    int row, rows; /* the item's first, and how many there are from it on */
    bool packed;
};

FUNCTION operand operand_of(tensor t, int corner, int place)
{
    const int column = corner + quad_line(false);
    const operand o = {elements(t) + column, t.stride[0], t.columns - column, place};
    return o;
}

FUNCTION void fetch_row(const operands *from, operand o, int first, quad *quads)
{
    const bool exists = first < from->rows;
    const int row = exists ? from->row + first : 0;
    const int slot = exists && o.place != MOE_AT_ROW ? slot_of(from->map, row) : 0;
    global const storage *vector = o.data + place_of(from->map, o.place, row, slot) * o.stride;
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        quads[part] =
            load_quad(vector + part * SPAN, 1, exists ? o.columns - part * SPAN : 0, from->packed);
}

FUNCTION void fetch(const operands *from, int first, quad *left, quad *right)
{
    fetch_row(from, from->left, first, left);
    fetch_row(from, from->right, first, right);
}

KERNEL(GEMM_ITEMS)
void reduce_gemm(MAP, TENSOR(left), TENSOR(right), TENSOR(out), TENSOR(factors), const int left_at,
                 const int right_at, const int accumulate, const int packed)
{
    local panel panels[2];
    OPEN_MAP;
    OPEN(left);
    OPEN(right);
    OPEN(out);
    OPEN(factors);
    const int down = (left.columns - 1) / TILE + 1, across = (right.columns - 1) / TILE + 1;
    const int expert = group_index() / across / down, rows = count_rows(map, expert);
    const int top = group_index() / across % down * TILE, corner = group_index() % across * TILE;
    const operands from = {map,
                           operand_of(left, top, left_at),
                           operand_of(right, corner, right_at),
                           first_row(map, expert) + quad_depth(false),
                           rows - quad_depth(false),
                           packed};
    volatile real total[OWN * OWN];
    const int run = sizeof(storage) == 4 ? 2 * MOE_RUN_TERMS : LONG_RUN;
    multiply(panels, &from, false, false, rows, run, total);
    const real factor = factors.dtype ? load(factors, expert) : 1;

#pragma unroll 1
    for (int i = 0; i < OWN * OWN; i++) {
        const int line = top + sum_line(i / OWN), column = corner + sum_column(i % OWN);
        const long to = at(out, expert, line) + column * out.stride[2];
        if (line < left.columns && column < right.columns)
            store(out, to, accumulate ? load(out, to) + factor * total[i] : factor * total[i]);
    }
}
