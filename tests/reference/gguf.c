/* GGUF's blocks, one value at a time. A block is read as a string of bits, the lowest first. */
#include "reference.h"

#include <math.h>

static int bits_at(const uint8_t *block, int byte, int bit, int count)
{
    int value = 0;
    for (int b = bit + count - 1; b >= bit; b--)
        value = 2 * value + (block[byte + b / 8] >> b % 8 & 1);
    return value;
}

static double half_at(const uint8_t *block, int byte)
{
    uint16_t bits = (uint16_t)bits_at(block, byte, 0, 16);
    const moe_tensor half = moe_tensor_1d(&bits, MOE_F16, 1);
    return ref_get(&half, 0);
}

/* Of 32 codes in the 16 bytes from `byte` on. */
static int nibble_at(const uint8_t *block, int byte, int i)
{
    return i < 16 ? bits_at(block, byte + i, 0, 4) : bits_at(block, byte + i - 16, 4, 4);
}

static double level(int code)
{
    static const int levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
    return levels[code];
}

/* The scale of Q4_K's or Q5_K's run of 32, or if `which` is 1 its minimum. */
static int six_bits(const uint8_t *block, int run, int which)
{
    if (run < 4)
        return bits_at(block, 4 + 4 * which + run, 0, 6);
    return bits_at(block, 8 + run, 4 * which, 4) + 16 * bits_at(block, 4 * which + run, 6, 2);
}

double ref_gguf_value(moe_format format, const uint8_t *b, int i)
{
    const int run = i / 32;
    const int place = i % 32;
    const int pair = i / 128 * 32 + place; /* the byte of a two-bit code, and its bit */
    const int pair_bit = run % 4 * 2;
    const int sixteen = i / 16;
    switch (format) {
    case MOE_FORMAT_Q4_0:
        return half_at(b, 0) * (nibble_at(b, 2, i) - 8);
    case MOE_FORMAT_Q4_1:
        return half_at(b, 0) * nibble_at(b, 4, i) + half_at(b, 2);
    case MOE_FORMAT_Q5_0:
        return half_at(b, 0) * (16 * bits_at(b, 2, i, 1) + nibble_at(b, 6, i) - 16);
    case MOE_FORMAT_Q5_1:
        return half_at(b, 0) * (16 * bits_at(b, 4, i, 1) + nibble_at(b, 8, i)) + half_at(b, 2);
    case MOE_FORMAT_Q8_0:
        return half_at(b, 0) * (int8_t)b[2 + i];
    case MOE_FORMAT_Q2_K:
        return half_at(b, 80) * bits_at(b, sixteen, 0, 4) * bits_at(b, 16 + pair, pair_bit, 2) -
               half_at(b, 82) * bits_at(b, sixteen, 4, 4);
    case MOE_FORMAT_Q3_K:
        return half_at(b, 108) *
               (bits_at(b, 96 + sixteen % 8, sixteen / 8 * 4, 4) +
                16 * bits_at(b, 104 + sixteen % 4, sixteen / 4 * 2, 2) - 32) *
               (bits_at(b, 32 + pair, pair_bit, 2) - (bits_at(b, place, run, 1) ? 0 : 4));
    case MOE_FORMAT_Q4_K:
        return half_at(b, 0) * six_bits(b, run, 0) *
                   bits_at(b, 16 + run / 2 * 32 + place, run % 2 * 4, 4) -
               half_at(b, 2) * six_bits(b, run, 1);
    case MOE_FORMAT_Q5_K:
        return half_at(b, 0) * six_bits(b, run, 0) *
                   (bits_at(b, 48 + run / 2 * 32 + place, run % 2 * 4, 4) +
                    16 * bits_at(b, 16 + place, run, 1)) -
               half_at(b, 2) * six_bits(b, run, 1);
    case MOE_FORMAT_Q6_K:
        return half_at(b, 208) * (int8_t)b[192 + sixteen] *
               (bits_at(b, i / 128 * 64 + i % 64, i % 128 < 64 ? 0 : 4, 4) +
                16 * bits_at(b, 128 + pair, pair_bit, 2) - 32);
    case MOE_FORMAT_IQ4_NL:
        return half_at(b, 0) * level(nibble_at(b, 2, i));
    case MOE_FORMAT_IQ4_XS:
        return half_at(b, 0) * (bits_at(b, 4, 4 * run, 4) + 16 * bits_at(b, 2, 2 * run, 2) - 32) *
               level(nibble_at(b, 8 + 16 * run, place));
    case MOE_FORMAT_GGUF_MXFP4:
        return ldexp(ref_code_value(MOE_E2M1, (unsigned)nibble_at(b, 1, i)), b[0] - 127);
    default:
        return NAN;
    }
}
