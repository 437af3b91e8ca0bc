/* FP8 codes times a few dozen rows on AMX, with nothing of the weights transposed or scaled.
 * Sixteen lines become bf16, exactly, a *piece* of their depth at a time, and are the left operand.
 * The inputs are the right one, so a tile of sums has a line in each row, which that line's scale
 * multiplies. Tile registers 0 and 1 hold sums, 2 and 3 inputs, and 4 to 7 a piece. */
#ifndef MOE_CPU_KERNELS_QUANT_FP8_TILES_H
#define MOE_CPU_KERNELS_QUANT_FP8_TILES_H

#include "backends/cpu/kernels/quant/fp8_dots.h"
#include "backends/cpu/kernels/tiles.h"

enum { PIECE_RUNS = 4, ROW_GROUPS = FP8_ROWS / TILE_LINES };

typedef vec tile[TILE_LINES];

typedef struct fp8_tiles {
    tile pieces[2][PIECE_RUNS];
    tile dots[ROW_GROUPS];
    tile totals[ROW_GROUPS];
    moe_real scales[TILE_LINES][MOST_SCALES + LANES];
    /* For each group of rows, [pairs of inputs,rows]. */
    packed in[ROW_GROUPS][GEMV_DEPTH / 2 * TILE_LINES + LANES];
} fp8_tiles;

/* `count` is a multiple of CODE_RUN. */
static void fp8_pack_inputs(fp8_tiles *state, const char *const *from, int rows, int64_t count)
{
    const int64_t width = rows_in_tile(rows);
    for (int64_t group = 0; group * width < rows; group++)
        for (int64_t pair = 0; pair < count / 2; pair += LANES) {
            tile square;
            UNROLL
            for (int i = 0; i < TILE_LINES; i++)
                square[i] = (vec)_mm512_loadu_si512(from[host_min(group * width + i, rows - 1)] +
                                                    pair * sizeof(packed));
            vec_transpose(square);
            UNROLL
            for (int i = 0; i < TILE_LINES; i++)
                memcpy(state->in[group] + (pair + i) * width, &square[i], sizeof(vec));
        }
}

/* A run of codes as bf16, too small by MOE_E4M3_HALF_FACTOR. Shifted up, a code lacks only the top
 * bits of its exponent, unless it is subnormal or NaN. The sixteen magnitudes around those look up
 * which bits to flip. */
INLINE vec fp8_as_bf16(const uint8_t *codes)
{
    enum { TOP = 0x3800 };
    static const uint16_t flips[32] = {0,      0x3710, 0x37a0,     0x37f0, 0x3840, 0x3870,
                                       0x3820, 0x3810, [24] = TOP, TOP,    TOP,    TOP,
                                       TOP,    TOP,    TOP,        0x7800};
    const __m512i wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)codes));
    const __mmask32 is_special = _mm512_testn_epi16_mask(
        _mm512_add_epi16(wide, _mm512_set1_epi16(8)), _mm512_set1_epi16(0x70));
    const __m512i flipped = _mm512_mask_permutexvar_epi16(_mm512_set1_epi16(TOP), is_special, wide,
                                                          _mm512_loadu_si512(flips));
    return (vec)((_mm512_slli_epi16(wide, 4) & _mm512_set1_epi16((short)0x87f0)) ^ flipped);
}

/* Sixteen lines. Past the last, they repeat it. */
typedef struct fp8_panel {
    const uint8_t *codes[TILE_LINES];
    const moe_real *scales[TILE_LINES];
    const uint8_t *next; /* the bytes to prefetch */
} fp8_panel;

static void find_panel(fp8_panel *to, fp8_tiles *state, const quant_lines *from, int64_t first,
                       int64_t lines, int64_t length)
{
    const int32_t block_out = from->scaling->block_out;
    const int blocks = count_scales(from, length);
    int32_t within = (int32_t)(from->first_line + first) % block_out;
    for (int i = 0; i < TILE_LINES; i++, within = within + 1 == block_out ? 0 : within + 1) {
        to->codes[i] = from->codes + host_min(first + i, lines - 1) * from->step;
        if (i > 0 && (within > 0 || first + i >= lines)) {
            to->scales[i] = to->scales[i - 1];
            continue;
        }
        load_fp8_line(state->scales[i], from, first + i, blocks);
        to->scales[i] = state->scales[i];
    }
    to->next = to->codes[0] + (first + TILE_LINES < lines ? TILE_LINES * from->step : 0);
}

/* Columns of one block. */
typedef struct fp8_piece {
    int64_t first;
    int64_t runs;
    int64_t block;
    int64_t block_end;
} fp8_piece;

INLINE fp8_piece piece_after(fp8_piece last, int64_t block_in, int64_t length)
{
    fp8_piece next = {last.first + last.runs * CODE_RUN, 0, last.block, last.block_end};
    if (next.first == next.block_end) {
        next.block++;
        next.block_end += block_in;
    }
    next.runs = host_min((host_min(next.block_end, length) - next.first) / CODE_RUN, PIECE_RUNS);
    return next;
}

INLINE void decode_piece(tile to[PIECE_RUNS], const fp8_panel *from, fp8_piece piece)
{
    for (int64_t run = 0; run < piece.runs; run++) {
        const int64_t column = piece.first + run * CODE_RUN;
        UNROLL
        for (int i = 0; i < TILE_LINES; i++) {
            if (i % 2 == 0)
                __builtin_prefetch(from->next + column * TILE_LINES + i * CODE_RUN, 0, 2);
            to[run][i] = fp8_as_bf16(from->codes[i] + column);
        }
    }
}

#define ADD_RUN(sums, run, inputs, codes)                                                          \
    if (piece.runs > (run)) {                                                                      \
        if (group == 0)                                                                            \
            _tile_loadd(codes, decoded[run], sizeof(vec));                                         \
        _tile_loadd(inputs, in + LANES * width * (run), width * sizeof(packed));                   \
        _tile_dpbf16ps(sums, codes, inputs);                                                       \
    }

#define MULTIPLY_GROUP(sums)                                                                       \
    _tile_zero(sums);                                                                              \
    ADD_RUN(sums, 0, 2, 4)                                                                         \
    ADD_RUN(sums, 1, 3, 5)                                                                         \
    ADD_RUN(sums, 2, 2, 6)                                                                         \
    ADD_RUN(sums, 3, 3, 7)

/* It leaves the last group of rows in its tile. */
INLINE void multiply_piece(fp8_tiles *state, tile decoded[PIECE_RUNS], fp8_piece piece,
                           int64_t groups, int64_t width)
{
    finish_stores();
    for (int64_t group = 0; group < groups; group++) {
        const packed *in = state->in[group] + piece.first / 2 * width;
        if (group % 2 == 0) {
            MULTIPLY_GROUP(0)
            if (group > 0)
                _tile_stored(1, state->dots[group - 1], sizeof(vec));
        } else {
            MULTIPLY_GROUP(1)
            _tile_stored(0, state->dots[group - 1], sizeof(vec));
        }
    }
}

INLINE void store_last_group(fp8_tiles *state, int64_t groups)
{
    if (groups % 2)
        _tile_stored(0, state->dots[groups - 1], sizeof(vec));
    else
        _tile_stored(1, state->dots[groups - 1], sizeof(vec));
}

INLINE void add_scaled_dots(fp8_tiles *state, const fp8_panel *of, int64_t block, int64_t groups)
{
    UNROLL
    for (int i = 0; i < TILE_LINES; i++) {
        const vec scale = vec_splat(of->scales[i][block]);
        for (int64_t group = 0; group < groups; group++)
            state->totals[group][i] =
                vec_fma(state->dots[group][i], scale, state->totals[group][i]);
    }
}

/* `length` is a multiple of CODE_RUN. It may write sums past the last line, up to a whole tile. */
static __attribute__((noinline)) void fp8_stream_tiles(int rows, gemv_sums *sums, fp8_tiles *state,
                                                       const quant_lines *from, int64_t lines,
                                                       int64_t length)
{
    const int64_t block_in = from->scaling->block_in;
    const int64_t width = rows_in_tile(rows);
    const int64_t groups = moe_divide_up(rows, width);
    const tile_shape narrow = {TILE_LINES, width * (int64_t)sizeof(packed)};
    const tile_shape whole = {TILE_LINES, sizeof(vec)};
    const fp8_piece start = {.block_end = block_in - from->first_column % block_in};
    set_tile_shapes((tile_shape[]){narrow, narrow, narrow, narrow, whole, whole, whole, whole});
    memset(state->dots, 0, (size_t)groups * sizeof(tile));
    for (int64_t first = 0; first < lines; first += TILE_LINES) {
        fp8_panel panel;
        find_panel(&panel, state, from, first, lines, length);
        memset(state->totals, 0, (size_t)groups * sizeof(tile));
        fp8_piece piece = piece_after(start, block_in, length);
        decode_piece(state->pieces[0], &panel, piece);
        for (int side = 0; piece.runs > 0; side ^= 1) {
            const fp8_piece next = piece_after(piece, block_in, length);
            multiply_piece(state, state->pieces[side], piece, groups, width);
            decode_piece(state->pieces[!side], &panel, next); /* while the tiles are busy */
            store_last_group(state, groups);
            add_scaled_dots(state, &panel, piece.block, groups);
            piece = next;
        }
        for (int64_t group = 0; group < groups; group++) {
            vec_transpose(state->totals[group]);
            for (int64_t i = 0; i < host_min(width, rows - group * width); i++)
                vec_store(sums[group * width + i] + first,
                          state->totals[group][i] * MOE_E4M3_HALF_FACTOR);
        }
    }
    restore_tile_shapes();
}

#endif
