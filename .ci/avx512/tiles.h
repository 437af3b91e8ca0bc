/* A model of the AMX instructions that the kernels use. It traps where the processor would. */
#include <stdint.h>
#include <string.h>

static _Thread_local struct {
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes;
    union {
        int8_t bytes[16][64];
        uint16_t halves[16][32];
        int32_t ints[16][16];
        float floats[16][16];
    } tiles[8];
} amx;

static inline void amx_require(int condition)
{
    if (!condition)
        __builtin_trap();
}

static inline int amx_rows(int tile)
{
    amx_require(amx.shapes.palette == 1 && amx.shapes.rows[tile] > 0);
    return amx.shapes.rows[tile];
}

static inline void amx_configure(const void *shapes)
{
    memset(&amx, 0, sizeof amx);
    memcpy(&amx.shapes, shapes, sizeof amx.shapes);
    for (int i = 0; i < 16; i++)
        amx_require(amx.shapes.rows[i] <= (i < 8 ? 16 : 0) && amx.shapes.row_bytes[i] <= 64 &&
                    !amx.shapes.rows[i] == !amx.shapes.row_bytes[i]);
}

static inline void amx_load(int tile, const void *from, int64_t stride)
{
    for (int i = 0; i < amx_rows(tile); i++)
        memcpy(amx.tiles[tile].bytes[i], (const char *)from + i * stride,
               amx.shapes.row_bytes[tile]);
}

static inline void amx_store(int tile, void *to, int64_t stride)
{
    for (int i = 0; i < amx_rows(tile); i++)
        memcpy((char *)to + i * stride, amx.tiles[tile].bytes[i], amx.shapes.row_bytes[tile]);
}

static inline float amx_flush(float value)
{
    return __builtin_fabsf(value) < 0x1p-126F ? 0 : value;
}

static inline float amx_widen(uint16_t half)
{
    const uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return amx_flush(value);
}

static inline void amx_multiply(int sums, int left, int right, int is_bf16)
{
    const uint16_t *bytes = amx.shapes.row_bytes;
    amx_require(sums != left && sums != right && left != right && bytes[sums] % 4 == 0 &&
                amx_rows(sums) == amx_rows(left) && bytes[sums] == bytes[right] &&
                bytes[left] == 4 * amx_rows(right));
    for (int i = 0; i < amx_rows(sums); i++)
        for (int j = 0; j < bytes[sums] / 4; j++) {
            float *sum = &amx.tiles[sums].floats[i][j];
            for (int k = 0; is_bf16 && k < bytes[left] / 2; k++)
                *sum =
                    amx_flush(*sum + amx_widen(amx.tiles[left].halves[i][k]) *
                                         amx_widen(amx.tiles[right].halves[k / 2][2 * j + k % 2]));
            for (int k = 0; !is_bf16 && k < bytes[left]; k++)
                amx.tiles[sums].ints[i][j] +=
                    amx.tiles[left].bytes[i][k] * amx.tiles[right].bytes[k / 4][4 * j + k % 4];
        }
}

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#undef _tile_dpbssd
#define _tile_loadconfig amx_configure
#define _tile_storeconfig(to) memcpy(to, &amx.shapes, sizeof amx.shapes)
#define _tile_loadd amx_load
#define _tile_stream_loadd amx_load
#define _tile_stored amx_store
#define _tile_zero(tile) memset(&amx.tiles[tile], 0, 64 * amx_rows(tile))
#define _tile_dpbf16ps(sums, left, right) amx_multiply(sums, left, right, 1)
#define _tile_dpbssd(sums, left, right) amx_multiply(sums, left, right, 0)
