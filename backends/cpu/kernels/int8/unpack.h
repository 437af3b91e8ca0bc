/* Weights as bytes for the dot-product instructions. Each lane follows a line of its own, so a
 * format's blocks are taken apart for LANES outputs at once, scales and all, and no sum ever
 * crosses lanes. backends/common/formats describes the blocks. */
#ifndef MOE_CPU_KERNELS_INT8_UNPACK_H
#define MOE_CPU_KERNELS_INT8_UNPACK_H

#include "backends/cpu/kernels/int8/inputs.h"
#include "backends/cpu/kernels/quant/formats.h"

enum { RUN_VECTORS = RUN / 4, LOAD = 16 /* the bytes that vec_load_lines takes from a line */ };

/* What makes a code its value. */
typedef enum offset_kind {
    NO_OFFSET,  /* scale * code */
    ZERO_POINT, /* scale * (code - offset) */
    MINIMUM     /* scale * code + offset */
} offset_kind;

enum { SIGNED_BYTES = -1 };

typedef struct int8_layout {
    int largest; /* of the unpacked codes, or SIGNED_BYTES; 0 if the format is not of integers */
    offset_kind offset;
    int scales;    /* in a run: 1 or 2 */
    int body_at;   /* in a block, where its whole loads start */
    int head_at;   /* and one more load that holds its other bytes */
    int is_parted; /* see part_even_and_odd */
} int8_layout;

/* clang-format off */
#define EACH_INT8_FORMAT(X) \
    X(MOE_FORMAT_MXFP4, 24, ZERO_POINT, 1, 0, 0, 1) \
    X(MOE_FORMAT_NVFP4, 24, ZERO_POINT, 2, 0, 0, 1) \
    X(MOE_FORMAT_UINT4, 15, ZERO_POINT, 1, 0, 0, 1) \
    X(MOE_FORMAT_UINT8, SIGNED_BYTES, ZERO_POINT, 1, 0, 0, 0) \
    X(MOE_FORMAT_INT8, SIGNED_BYTES, ZERO_POINT, 1, 0, 0, 0) \
    X(MOE_FORMAT_Q4_0, 15, ZERO_POINT, 1, 2, 0, 0) \
    X(MOE_FORMAT_Q4_1, 15, MINIMUM, 1, 4, 0, 0) \
    X(MOE_FORMAT_Q5_0, 31, ZERO_POINT, 1, 6, 0, 0) \
    X(MOE_FORMAT_Q5_1, 31, MINIMUM, 1, 8, 0, 0) \
    X(MOE_FORMAT_Q8_0, SIGNED_BYTES, NO_OFFSET, 1, 2, 0, 0) \
    X(MOE_FORMAT_Q2_K, 3, MINIMUM, 2, 0, 68, 0) \
    X(MOE_FORMAT_Q3_K, 7, ZERO_POINT, 2, 0, 94, 0) \
    X(MOE_FORMAT_Q4_K, 15, MINIMUM, 1, 16, 0, 0) \
    X(MOE_FORMAT_Q5_K, 31, MINIMUM, 1, 16, 0, 0) \
    X(MOE_FORMAT_Q6_K, 63, ZERO_POINT, 2, 0, 194, 0) \
    X(MOE_FORMAT_IQ4_NL, SIGNED_BYTES, NO_OFFSET, 1, 2, 0, 0) \
    X(MOE_FORMAT_IQ4_XS, SIGNED_BYTES, NO_OFFSET, 1, 8, 0, 0) \
    X(MOE_FORMAT_GGUF_MXFP4, 24, ZERO_POINT, 1, 1, 0, 0)
/* clang-format on */

#define LAYOUT_ENTRY(format, ...) [format] = {__VA_ARGS__},

INLINE int8_layout int8_layout_of(moe_format format)
{
    static const int8_layout layouts[] = {EACH_INT8_FORMAT(LAYOUT_ENTRY)};
    return (size_t)format < sizeof layouts / sizeof *layouts ? layouts[format] : (int8_layout){0};
}

enum { MOST_BODY_WORDS = 52 };

/* One block of each line: vector i has its bytes 4i to 4i + 3. */
typedef struct block_words {
    words head[LOAD / 4];
    words body[MOST_BODY_WORDS];
    const uint8_t *const *line;
    int64_t body_at;
    unsigned loaded; /* a bit for each of the body's loads; the compiler works it out */
} block_words;

/* A load is made when it is first needed, which leaves registers free until then. */
INLINE words body_word(block_words *block, int i)
{
    const int load = i / 4;
    if (!(block->loaded >> load & 1))
        vec_load_lines(block->body + 4 * load, block->line, block->body_at + load * LOAD);
    block->loaded |= 1U << load;
    return block->body[i];
}

typedef struct weight_run {
    words codes[RUN_VECTORS]; /* four in each lane */
    vec scale[2];
    vec offset[2];
} weight_run;

INLINE vec to_floats(words numbers)
{
    return (vec)moe_to_floats((moe_ints)numbers);
}

INLINE words byte_of(const words *from, int i)
{
    return from[i / 4] >> (i % 4 * 8) & 255;
}

INLINE vec signed_byte_of(words from, int i)
{
    return to_floats((words)((moe_ints)(from << (24 - i * 8)) >> 24));
}

/* `i` is even. */
INLINE vec half_of(const words *from, int i)
{
    return vec_from_halves(from[i / 4] >> (i % 4 * 8));
}

/* Of each byte, `bits` bits from bit `first` on, moved to bit `to`. */
INLINE words fields(words bytes, int first, int bits, int to)
{
    return (first > to ? bytes >> (first - to) : bytes << (to - first)) &
           (((1U << bits) - 1) << to) * 0x01010101U;
}

/* Vector i of 32 codes in 16 bytes, in GGUF's order and in the parted one. */
INLINE words gguf_nibbles(block_words *block, int run, int i)
{
    return fields(body_word(block, 4 * run + i % 4), i / 4 * 4, 4, 0);
}

INLINE words parted_nibbles(block_words *block, int i)
{
    return fields(body_word(block, i / 2), i % 2 * 4, 4, 0);
}

/* Bits 4i to 4i + 3, as bit 4 of a byte each. */
INLINE words fifth_bits(words bits, int i)
{
    return (bits >> 4 * i & 15) * 0x02040810U & 0x10101010U;
}

/* Vector i of a K-quant's run, from layers of `bits` bits in `vectors` vectors, from `first` on. */
INLINE words k_codes(block_words *block, int first, int run, int i, int bits, int vectors, int to)
{
    const int place = run * RUN_VECTORS + i;
    const int layers = 8 / bits;
    return fields(body_word(block, first + place / (vectors * layers) * vectors + place % vectors),
                  place / vectors % layers * bits, bits, to);
}

/* Twice its value, plus 12. */
INLINE words from_e2m1(words codes)
{
    static const int8_t table[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return vec_look_up_bytes(table, codes);
}

INLINE words from_levels(words codes)
{
    static const int8_t table[16] = MOE_GGUF_LEVELS;
    return vec_look_up_bytes(table, codes);
}

INLINE words unpack_codes(moe_format format, block_words *block, int run, int i)
{
    switch (format) {
    case MOE_FORMAT_MXFP4:
    case MOE_FORMAT_NVFP4:
        return from_e2m1(parted_nibbles(block, i));
    case MOE_FORMAT_UINT4:
        return parted_nibbles(block, i);
    case MOE_FORMAT_UINT8:
        return body_word(block, i) ^ 0x80808080U;
    case MOE_FORMAT_INT8:
    case MOE_FORMAT_Q8_0:
        return body_word(block, i);
    case MOE_FORMAT_Q4_0:
    case MOE_FORMAT_Q4_1:
        return gguf_nibbles(block, run, i);
    case MOE_FORMAT_Q5_0:
        return gguf_nibbles(block, run, i) |
               fifth_bits(block->head[i / 4] >> (i < 4 ? 16 : 0), i % 4);
    case MOE_FORMAT_Q5_1:
        return gguf_nibbles(block, run, i) | fifth_bits(block->head[1], i);
    case MOE_FORMAT_Q2_K:
        return k_codes(block, 4, run, i, 2, 8, 0);
    case MOE_FORMAT_Q3_K:
        return k_codes(block, 8, run, i, 2, 8, 0) | k_codes(block, 0, run, i, 1, 8, 2);
    case MOE_FORMAT_Q4_K:
        return k_codes(block, 0, run, i, 4, 8, 0);
    case MOE_FORMAT_Q5_K:
        return k_codes(block, 8, run, i, 4, 8, 0) | k_codes(block, 0, run, i, 1, 8, 4);
    case MOE_FORMAT_Q6_K:
        return k_codes(block, 0, run, i, 4, 16, 0) | k_codes(block, 32, run, i, 2, 8, 4);
    case MOE_FORMAT_IQ4_NL:
    case MOE_FORMAT_IQ4_XS:
        return from_levels(gguf_nibbles(block, run, i));
    case MOE_FORMAT_GGUF_MXFP4:
        return from_e2m1(gguf_nibbles(block, run, i));
    default:
        __builtin_trap();
    }
}

/* The 6-bit scales of Q4_K and Q5_K, or with `is_minimum` their minima. */
INLINE vec k_scale(const words *head, int run, int is_minimum)
{
    const words own = head[1 + is_minimum];
    const words four = run < 4 ? fields(own, 0, 6, 0)
                               : fields(own, 6, 2, 4) | fields(head[3], 4 * is_minimum, 4, 0);
    return to_floats(byte_of(&four, run % 4));
}

INLINE vec six_bit_scale(words low, words high)
{
    return to_floats(((low & 15) | (high & 3) << 4) - 32);
}

/* For scale `j` of a GGUF block. `d` holds the block's two fp16 numbers. */
INLINE void unpack_scale(moe_format format, block_words *block, const vec d[2], int j, vec *scale,
                         vec *offset)
{
    const words *head = block->head;
    *scale = d[0];
    *offset = d[1];
    switch (format) {
    case MOE_FORMAT_Q4_0:
    case MOE_FORMAT_Q5_0:
        *offset = vec_splat(format == MOE_FORMAT_Q4_0 ? 8 : 16);
        break;
    case MOE_FORMAT_Q2_K: {
        const words both = body_word(block, j / 4) >> (j % 4 * 8);
        *scale *= to_floats(both & 15);
        *offset = -d[1] * to_floats(both >> 4 & 15);
        break;
    }
    case MOE_FORMAT_Q3_K:
        *scale *= six_bit_scale(byte_of(head, 2 + j % 8) >> (j / 8 * 4),
                                byte_of(head, 10 + j % 4) >> (j / 4 * 2));
        *offset = vec_splat(4);
        break;
    case MOE_FORMAT_Q4_K:
    case MOE_FORMAT_Q5_K:
        *scale *= k_scale(head, j, 0);
        *offset = -d[1] * k_scale(head, j, 1);
        break;
    case MOE_FORMAT_Q6_K:
        *scale *= signed_byte_of(body_word(block, 48 + j / 4), j % 4);
        *offset = vec_splat(32);
        break;
    case MOE_FORMAT_IQ4_XS:
        *scale *= six_bit_scale(head[1] >> 4 * j, head[0] >> (16 + 2 * j));
        break;
    case MOE_FORMAT_GGUF_MXFP4: {
        const words power = byte_of(head, 0);
        const words is_tiny = (words)((moe_ints)power < 2);
        *scale = (vec)((is_tiny & (power + 1) << 21) | (~is_tiny & (power - 1) << 23));
        *offset = vec_splat(12);
        break;
    }
    default: /* the block's own two are all */
        break;
    }
}

/* Where a block's fp16 scale lies in its head. */
INLINE int scale_place(moe_format format)
{
    return format == MOE_FORMAT_Q2_K ? 12 : int8_layout_of(format).head_at ? 14 : 0;
}

#endif
