/* What the kernels on AMX share: setting up its eight tile registers. */
#ifndef MOE_CPU_KERNELS_TILES_H
#define MOE_CPU_KERNELS_TILES_H

#include "backends/cpu/kernels/span.h"

enum { TILE_REGISTERS = 8, TILE_LINES = 16 };

typedef struct tile_shape {
    int64_t rows;
    int64_t row_bytes;
} tile_shape;

/* GCC's tile loads do not say that they read memory. */
INLINE void finish_stores(void)
{
    __asm__ volatile("" ::: "memory");
}

typedef struct tile_config {
    _Alignas(CACHE_LINE) uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_config;

/* The thread may be ggml's, which sets its shapes once and counts on them from then on. */
static _Thread_local tile_config found_config;

/* GCC thinks that these instructions reach only 8 bytes. */
INLINE void touch_config(const tile_config *config)
{
    __asm__ volatile("" : : "r"(config) : "memory");
}

static void restore_tile_shapes(void)
{
    touch_config(&found_config);
    _tile_loadconfig(&found_config); /* which releases the tiles if it is all zeros */
}

/* Until restore_tile_shapes. */
static void set_tile_shapes(const tile_shape shapes[TILE_REGISTERS])
{
    _tile_storeconfig(&found_config);
    tile_config config = {.palette = 1};
    for (int i = 0; i < TILE_REGISTERS; i++) {
        config.row_bytes[i] = (uint16_t)shapes[i].row_bytes;
        config.rows[i] = (uint8_t)shapes[i].rows;
    }
    touch_config(&config);
    _tile_loadconfig(&config);
}

/* Rows are cut into the fewest groups that fit a tile. This is the rows in each. */
INLINE int64_t rows_in_tile(int64_t rows)
{
    return moe_divide_up(rows, moe_divide_up(rows, TILE_LINES));
}

#endif
