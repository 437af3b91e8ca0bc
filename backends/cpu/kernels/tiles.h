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

static void set_tile_shapes(const tile_shape shapes[TILE_REGISTERS])
{
    struct {
        _Alignas(CACHE_LINE) uint8_t palette;
        uint8_t reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    for (int i = 0; i < TILE_REGISTERS; i++) {
        config.row_bytes[i] = (uint16_t)shapes[i].row_bytes;
        config.rows[i] = (uint8_t)shapes[i].rows;
    }
    __asm__ volatile("" : : "r"(&config) : "memory"); /* GCC thinks that only 8 bytes are read */
    _tile_loadconfig(&config);
}

/* Rows are cut into the fewest groups that fit a tile. This is the rows in each. */
INLINE int64_t rows_in_tile(int64_t rows)
{
    return moe_divide_up(rows, moe_divide_up(rows, TILE_LINES));
}

#endif
