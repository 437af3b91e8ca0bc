/* The row GEMM on the tiles of tile.h, with the gather of its input fused. */
#include "backends/opencl/kernels/row_product.h"
#include "backends/opencl/kernels/tile.h"

struct operands {
    global const storage *in[PARTS], *weight[PARTS];
    long line_stride, depth_stride; /* the weight's */
    int depth;
    int lines; /* of the weight, from the item's first on */
    bool along_depth, packed;
};

FUNCTION void fetch(const operands *from, int first, quad *left, quad *right)
{
    const int rest = from->depth - first;
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        const int lines = from->lines - part * SPAN, depth = rest - quad_depth(from->along_depth);
        left[part] = load_quad(from->in[part] + first, 1, rest - quad_depth(true), from->packed);
        right[part] = load_quad(from->weight[part] + first * from->depth_stride,
                                from->along_depth ? from->depth_stride : from->line_stride,
                                min(lines, depth) <= 0 ? 0
                                : from->along_depth    ? depth
                                                       : lines,
                                from->packed);
    }
}

/* Expert e's tiles are numbered from its first row / TILE + e. That leaves gaps, but needs no
 * running sum. */
FUNCTION int first_tile(row_map map, int expert)
{
    return first_row(map, expert) / TILE + expert;
}

KERNEL(GEMM_ITEMS) void row_gemm(ROW_PRODUCT)
{
    local panel panels[2];
    OPEN_ROW_PRODUCT;
    const int column_tiles = (out.columns - 1) / TILE + 1;
    const int tile = group_index() / column_tiles, corner = group_index() % column_tiles * TILE;
    int expert = 0;
    for (int high = map.experts; high - expert > 1;) {
        const int middle = (expert + high) / 2;
        if (first_tile(map, middle) <= tile)
            expert = middle;
        else
            high = middle;
    }
    const long skipped = (long)(tile - first_tile(map, expert)) * TILE;
    if (skipped < 0 || skipped >= count_rows(map, expert))
        return;
    const int top = first_row(map, expert) + (int)skipped;
    const int count = min(TILE, count_rows(map, expert) - (int)skipped);

    const int line = corner + quad_line(along_depth);
    operands from = {.line_stride = weight.stride[1],
                     .depth_stride = weight.stride[2],
                     .depth = in.columns,
                     .lines = out.columns - line,
                     .along_depth = along_depth,
                     .packed = packed};
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        const int row = top + min(part * SPAN + quad_line(true), count - 1);
        const row_info r = {expert, row, slot_of(map, row)};
        from.in[part] = input_of(&p, r) + quad_depth(true);
        from.weight[part] = elements(weight) + at(weight, expert, line + part * SPAN) +
                            quad_depth(along_depth) * weight.stride[2];
    }
    volatile real total[OWN * OWN];
    multiply(panels, &from, true, along_depth, in.columns, LONG_RUN, total);

#pragma unroll 1
    for (int i = 0; i < OWN && sum_line(i) < count; i++) {
        const row_info r = {expert, top + sum_line(i), slot_of(map, top + sum_line(i))};
        const real factor = load_weight(scale, r.slot);
#pragma unroll 1
        for (int j = 0; j < OWN; j++)
            finish(&p, r, factor, corner + sum_column(j), total[i * OWN + j]);
    }
}
