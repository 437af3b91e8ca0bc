/* The int8 micro-kernel on AMX. Some runs of a panel are unpacked into the first-level cache. A
 * *step* then multiplies the codes that share one scale, a run or half of one, by a tile of up to
 * 16 rows. Its integers go through memory to the vector code that scales them, so it saves only
 * VNNI's own instructions, and gives VNNI's bits.
 *
 * Tile registers 0 to 3 hold the products of a *round* of four steps, 4 and 5 inputs, and 6 and 7
 * codes. A step is started a round before it is added, and stored half way between. */
#ifndef MOE_CPU_KERNELS_INT8_MULTIPLY_TILES_H
#define MOE_CPU_KERNELS_INT8_MULTIPLY_TILES_H

#include "backends/cpu/kernels/int8/panel.h"
#include "backends/cpu/kernels/tiles.h"

enum {
    ROUND = 4,
    STORE_LAG = ROUND / 2,
    HELD_RUNS = 16 /* whole blocks of any format, and whole rounds */
};

/* With fewer rows VNNI is as fast, as it keeps the codes in registers. Two scales in a run double
 * the steps. */
static int takes_tiles(moe_format format, int64_t rows)
{
    return rows >= (int8_layout_of(format).scales == 1 ? 12 : 32);
}

struct run_sink {
    weight_run *end;
};

/* AMX multiplies signed bytes, so a zero point that the format fixes is taken from the codes. */
INLINE int8_layout tiled_layout(moe_format format)
{
    int8_layout layout = int8_layout_of(format);
    if (layout.offset == ZERO_POINT && !(moe_traits_of(format).options & MOE_ZERO_POINTS))
        layout.offset = NO_OFFSET;
    return layout;
}

INLINE void take_run(moe_format format, weight_run *weights, run_sink *sink)
{
    typedef int8_t bytes __attribute__((vector_size(sizeof(words))));
    const int8_layout layout = tiled_layout(format);
    const int8_t zero =
        (int8_t)(layout.offset != int8_layout_of(format).offset ? weights->offset[0][0] : 0);
    weight_run *to = sink->end++;
    UNROLL
    for (int i = 0; i < RUN_VECTORS; i++)
        to->codes[i] = (words)((bytes)weights->codes[i] - zero);
    UNROLL
    for (int i = 0; i < layout.scales; i++) {
        to->scale[i] = weights->scale[i];
        if (layout.offset != NO_OFFSET)
            to->offset[i] = weights->offset[i];
    }
}

/* Some unpacked runs of a panel, and what they are multiplied by. */
typedef struct held_runs {
    const weight_run *weights;
    const input_run *in; /* [runs,rows] */
    int64_t runs;
    int64_t rows;
    const uint8_t *next; /* the bytes to prefetch, at an even pace */
    int64_t next_bytes;
} held_runs;

/* Where a step's operands are. */
typedef struct step_place {
    const input_run *in;
    const weight_run *weights;
} step_place;

INLINE step_place place_of(int scales, step_place round, int step, int64_t rows)
{
    return (step_place){round.in + step / scales * rows, round.weights + step / scales};
}

#define MULTIPLY(products, left, right)                                                            \
    _tile_loadd(left, at.in->codes + half * HALF_RUN, sizeof(input_run));                          \
    _tile_loadd(right, at.weights->codes + half * RUN_VECTORS / 2, sizeof(words));                 \
    _tile_zero(products);                                                                          \
    _tile_dpbssd(products, left, right)

INLINE void start_step(int scales, step_place round, int step, int64_t rows)
{
    const step_place at = place_of(scales, round, step, rows);
    const int64_t half = step % scales;
    if (step == 0) {
        MULTIPLY(0, 4, 6);
    } else if (step == 1) {
        MULTIPLY(1, 5, 7);
    } else if (step == 2) {
        MULTIPLY(2, 4, 6);
    } else {
        MULTIPLY(3, 5, 7);
    }
}

INLINE void store_step(int step, words products[ROUND][TILE_LINES])
{
    if (step == 0)
        _tile_stored(0, products[0], sizeof(words));
    else if (step == 1)
        _tile_stored(1, products[1], sizeof(words));
    else if (step == 2)
        _tile_stored(2, products[2], sizeof(words));
    else
        _tile_stored(3, products[3], sizeof(words));
}

INLINE void add_step(int8_layout layout, step_place at, int half, int64_t height,
                     const words products[TILE_LINES], vec sums[TILE_LINES])
{
    UNROLL
    for (int row = 0; row < TILE_LINES; row++) {
        if (row % 2 == 0 && row >= 4 && row >= height)
            break;
        sums[row] = add_products(layout, at.weights, half, at.in + row, products[row], sums[row]);
    }
}

/* It may multiply rows past the last, up to a tile, and runs up to a round. Neither is added to a
 * row that exists. */
INLINE void multiply_held_as(int8_layout layout, const held_runs *given, vec *sums)
{
    const held_runs held = *given;
    const weight_run *const end = held.weights + held.runs;
    const int64_t height = rows_in_tile(held.rows);
    const int64_t steps = moe_divide_up(held.rows, height) * held.runs * layout.scales;
    const int64_t pace = moe_divide_up(held.next_bytes, steps);
    const uint8_t *fetched = held.next;
    const uint8_t *wanted = held.next;
    words products[ROUND][TILE_LINES];
    step_place next = {held.in, held.weights};
    finish_stores();
    UNROLL
    for (int step = 0; step < ROUND; step++)
        start_step(layout.scales, next, step, held.rows);
    UNROLL
    for (int step = 0; step < ROUND - STORE_LAG; step++)
        store_step(step, products);
    for (int64_t first = 0; first < held.rows; first += height) {
        vec own[TILE_LINES];
        UNROLL
        for (int row = 0; row < TILE_LINES; row++)
            own[row] = sums[first + row];
        do {
            const step_place now = next;
            next = place_of(layout.scales, now, ROUND, held.rows);
            if (next.weights >= end)
                next = (step_place){held.in + first + height, held.weights};
            const int has_next = next.weights != held.weights || first + height < held.rows;
            UNROLL
            for (int step = 0; step < ROUND; step++) {
                const step_place at = place_of(layout.scales, now, step, held.rows);
                if (has_next)
                    start_step(layout.scales, next, step, held.rows);
                if (has_next || step < STORE_LAG)
                    store_step((step + ROUND - STORE_LAG) % ROUND, products);
                for (wanted += pace; fetched < wanted; fetched += CACHE_LINE)
                    __builtin_prefetch(fetched, 0, 2);
                if (at.weights < end)
                    add_step(layout, at, step % layout.scales, height, products[step], own);
            }
        } while (next.weights != held.weights);
        UNROLL
        for (int row = 0; row < TILE_LINES; row++)
            if (row < height)
                sums[first + row] = own[row];
    }
}

/* Only formats with one scale in a run have zero points of their own. */
static __attribute__((noinline)) void multiply_held(int8_layout layout, const held_runs *held,
                                                    vec *sums)
{
    if (layout.offset == ZERO_POINT)
        multiply_held_as((int8_layout){.offset = ZERO_POINT, .scales = 1}, held, sums);
    else if (layout.offset == MINIMUM && layout.scales == 1)
        multiply_held_as((int8_layout){.offset = MINIMUM, .scales = 1}, held, sums);
    else if (layout.offset == MINIMUM)
        multiply_held_as((int8_layout){.offset = MINIMUM, .scales = 2}, held, sums);
    else if (layout.scales == 1)
        multiply_held_as((int8_layout){.offset = NO_OFFSET, .scales = 1}, held, sums);
    else
        multiply_held_as((int8_layout){.offset = NO_OFFSET, .scales = 2}, held, sums);
}

#define DEFINE_HOLD(format, ...)                                                                   \
    static void hold_##format(const panel *p, host_range runs, weight_run *to)                     \
    {                                                                                              \
        unpack_runs(format, p, runs, 0, &(run_sink){to});                                          \
    }
EACH_INT8_FORMAT(DEFINE_HOLD)

#define HOLD_ENTRY(format, ...) [format] = hold_##format,

/* Writes a vector of sums for each row. */
static void multiply_panel(moe_format format, const panel *p, vec *sums)
{
    static void (*const hold[])(const panel *, host_range,
                                weight_run *) = {EACH_INT8_FORMAT(HOLD_ENTRY)};
    if (!takes_tiles(format, p->rows)) {
        moe_cpu_multiply_panel_vnni(format, p, sums);
        return;
    }
    const moe_traits traits = moe_traits_of(format);
    const int64_t run_bytes = LANES * RUN * traits.bytes / traits.values;
    weight_run weights[HELD_RUNS];
    memset(sums, 0, (size_t)(p->rows + TILE_LINES) * sizeof *sums);
    for (int64_t first = 0; first < p->runs; first += HELD_RUNS) {
        const int64_t runs = host_min(HELD_RUNS, p->runs - first);
        const held_runs held = {weights, p->in + first * p->rows,     runs,
                                p->rows, p->next + first * run_bytes, runs * run_bytes};
        hold[format](p, (host_range){first, first + runs}, weights);
        multiply_held(tiled_layout(format), &held, sums);
    }
}

static void panels_begin(moe_format format, int64_t rows)
{
    if (!takes_tiles(format, rows))
        return;
    const int64_t depth = RUN / int8_layout_of(format).scales;
    const tile_shape products = {rows_in_tile(rows), sizeof(words)};
    const tile_shape in = {products.rows, depth};
    const tile_shape codes = {depth / 4, sizeof(words)};
    set_tile_shapes((tile_shape[]){products, products, products, products, in, in, codes, codes});
}

static void panels_end(moe_format format, int64_t rows)
{
    if (takes_tiles(format, rows))
        restore_tile_shapes();
}

#endif
