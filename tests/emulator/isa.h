/* The vendors' matrix instructions, written out from their documented register layouts. */
#ifndef MOE_EMULATOR_ISA_H
#define MOE_EMULATOR_ISA_H

#include "backends/gpu/support/types.h"

namespace moe::emulator
{

/* The first lane resumes first after an exchange. It calls `gather` to fill in both operands, and
 * makes the product for all. */
struct Square {
    float at[16][16];
};

template <typename Gather>
const Square &product_of(int columns, Gather gather)
{
    static Square product;
    if (lane() != 0)
        return product;
    Square left, right; /* [row][depth] and [depth][column] */
    gather(&left, &right);
    product = {};
    for (int row = 0; row < 16; row++) {
        for (int depth = 0; depth < 16; depth++) {
            for (int column = 0; column < columns; column++)
                product.at[row][column] += left.at[row][depth] * right.at[depth][column];
        }
    }
    if (fault == Fault::matrix)
        product.at[9][5] = product.at[9][4];
    return product;
}

template <int LeftCount, int RightCount>
struct Operands {
    uint16_t left[LeftCount], right[RightCount];

    static Operands of(const void *left_bits, const void *right_bits)
    {
        Operands operands;
        memcpy(operands.left, left_bits, sizeof operands.left);
        memcpy(operands.right, right_bits, sizeof operands.right);
        return operands;
    }
};

/* NVIDIA's, from the PTX manual. */
struct Sm80Isa {
    /* A copy spoils its target at once and lands only when it is waited for, so that a stage which
     * is refilled too early, or read too early, shows. */
    static void copy_bytes(void *to, const void *from, int size, int read)
    {
        Queue &queue = own_queue();
        if (queue.issued - queue.landed == Queue::size)
            fail("too many asynchronous copies are under way");
        if ((uintptr_t(to) | (read ? uintptr_t(from) : 0)) % size != 0)
            fail("an asynchronous copy is misaligned");
        memset(to, 0xff, size);
        queue.copies[queue.issued++ % Queue::size] = {to, from, size, read, queue.groups};
    }

    static void copy(void *to, const void *from, bool exists)
    {
        copy_bytes(to, from, 16, exists ? 16 : 0);
    }

    static void copy_streamed(void *to, const void *from, bool exists)
    {
        copy(to, from, exists);
    }

    static void copy_word(void *to, const void *from, int bytes)
    {
        copy_bytes(to, from, 4, bytes);
    }

    static void sync_warp()
    {
        const Exchange<int> lanes(0);
    }

    static void commit()
    {
        own_queue().groups++;
    }

    template <int Pending>
    static void wait()
    {
        Queue &queue = own_queue();
        for (; queue.landed != queue.issued; queue.landed++) {
            const Copy &next = queue.copies[queue.landed % Queue::size];
            if (queue.groups - next.group <= Pending)
                break;
            memset(next.to, 0, next.size);
            if (next.read)
                memcpy(next.to, next.from, next.read);
        }
    }

    /* Lanes 8m to 8m+7 give the rows of matrix m. Lane l gets two neighbours from its row l/4, or
     * from its column l/4 if it is transposed. */
    template <bool Transposed>
    static void ldmatrix(uint32_t *words, const void *row)
    {
        const Exchange<const uint16_t *> rows(static_cast<const uint16_t *>(row));
        const int group = lane() / 4, pair = lane() % 4 * 2;
        for (int m = 0; m < 4; m++) {
            const auto element = [&](int i) {
                return Transposed ? rows[8 * m + pair + i][group] : rows[8 * m + group][pair + i];
            };
            words[m] = element(0) | uint32_t(element(1)) << 16;
        }
    }

    static void load_once(uint32_t *words, const void *from)
    {
        if (uintptr_t(from) % 16 != 0)
            fail("a load is misaligned");
        memcpy(words, from, 16);
    }

    static uint32_t repeat_half(uint32_t word, bool high)
    {
        return join_halves(word, word, high);
    }

    static uint32_t join_halves(uint32_t first, uint32_t second, bool high)
    {
        return high ? first >> 16 | (second & 0xffff0000u) : (first & 0xffffu) | second << 16;
    }

    static uint32_t extend_bytes(uint32_t word, bool high)
    {
        word >>= high ? 16 : 0;
        return uint16_t(int8_t(word)) | uint32_t(uint16_t(int8_t(word >> 8))) << 16;
    }

    static uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros)
    {
        return (ones & mask) | (zeros & ~mask);
    }

    static uint32_t flip_masked(uint32_t word, uint32_t mask, uint32_t bits)
    {
        return (word & mask) ^ bits;
    }

    static uint32_t permute_bytes(uint32_t first, uint32_t second, uint32_t selector)
    {
        const uint64_t both = uint64_t(second) << 32 | first;
        uint32_t word = 0;
        for (int i = 0; i < 4; i++)
            word |= uint32_t(both >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
        return word;
    }

    template <typename T>
    static uint32_t add_pairs(uint32_t a, uint32_t b)
    {
        return narrow_pair<T>(widen_low<T>(a) + widen_low<T>(b),
                              widen_high<T>(a) + widen_high<T>(b));
    }

    template <typename T>
    static uint32_t multiply_pairs(uint32_t a, uint32_t b)
    {
        return narrow_pair<T>(widen_low<T>(a) * widen_low<T>(b),
                              widen_high<T>(a) * widen_high<T>(b));
    }

    /* m16n8k16. */
    template <typename T>
    static void mma(float *d, const uint32_t *a, const uint32_t *b)
    {
        const Exchange<Operands<8, 4>> lanes(Operands<8, 4>::of(a, b));
        const Square &product = product_of(8, [&](Square *left, Square *right) {
            for (int l = 0; l < 32; l++) {
                const Operands<8, 4> held = lanes[l];
                for (int i = 0; i < 8; i++)
                    left->at[l / 4 + (i & 2 ? 8 : 0)][l % 4 * 2 + (i & 1) + (i & 4 ? 8 : 0)] =
                        widen(T{held.left[i]});
                for (int i = 0; i < 4; i++)
                    right->at[l % 4 * 2 + (i & 1) + (i & 2 ? 8 : 0)][l / 4] =
                        widen(T{held.right[i]});
            }
        });
        for (int i = 0; i < 4; i++)
            d[i] += product.at[lane() / 4 + (i & 2 ? 8 : 0)][lane() % 4 * 2 + (i & 1)];
    }

  private:
    struct Copy {
        void *to;
        const void *from;
        int size, read;
        unsigned group;
    };

    struct Queue {
        static constexpr unsigned size = 64;
        Copy copies[size];
        unsigned issued, landed, groups;
    };

    static Queue &own_queue()
    {
        static Queue queues[max_threads];
        return queues[thread_index.x];
    }
};

/* AMD's V_MFMA_F32_16X16X16 and V_MFMA_F32_16X16X4, from the CDNA 2 and 3 instruction set manuals.
 */
struct MfmaIsa {
    static constexpr bool in_this_pass = true;

    static bool flushes_subnormals()
    {
        return is_gfx90a;
    }

    template <typename T>
    static float input(uint16_t bits)
    {
        const bool is_subnormal = !(bits & (is_same<T, f16> ? 0x7c00 : 0x7f80));
        return is_subnormal && (is_gfx90a || fault == Fault::subnormals) ? 0 : widen(T{bits});
    }

    static void add_product(float *d, const Square &product)
    {
        for (int i = 0; i < 4; i++)
            d[i] += product.at[4 * (lane() / 16) + i][lane() % 16];
    }

    static void multiply_floats(float *d, float a, float b)
    {
        struct Two {
            float left, right;
        };
        const Exchange<Two> lanes(Two{a, b});
        add_product(d, product_of(16, [&](Square *left, Square *right) {
                        *left = *right = {};
                        for (int l = 0; l < 64; l++) {
                            left->at[l % 16][l / 16] = lanes[l].left;
                            right->at[l / 16][l % 16] = lanes[l].right;
                        }
                    }));
    }

    template <typename T, typename Fragment>
    static void multiply(float *d, const Fragment &a, const Fragment &b)
    {
        const Exchange<Operands<4, 4>> lanes(Operands<4, 4>::of(&a, &b));
        const Square &product = product_of(16, [&](Square *left, Square *right) {
            for (int i = 0; i < 16; i++) {
                for (int k = 0; k < 16; k++) {
                    const Operands<4, 4> held = lanes[i + 16 * (k / 4)];
                    left->at[i][k] = input<T>(held.left[k % 4]);
                    right->at[k][i] = input<T>(held.right[k % 4]);
                }
            }
        });
        add_product(d, product);
    }
};

/* AMD's V_WMMA_F32_16X16X16 for waves of 32, from the RDNA 3 instruction set manual. */
struct WmmaIsa {
    static constexpr bool in_this_pass = true;
    static constexpr int run = 16;

    template <typename T, typename Fragment>
    static void multiply(float *d, const Fragment &a, const Fragment &b)
    {
        const Exchange<Operands<16, 16>> lanes(Operands<16, 16>::of(&a, &b));
        const Square &product = product_of(16, [&](Square *left, Square *right) {
            for (int i = 0; i < 16; i++) {
                const Operands<16, 16> held = lanes[i], twin = lanes[i + 16];
                if (memcmp(&held, &twin, sizeof held) != 0)
                    fail("the halves of a wave gave WMMA different operands");
                for (int k = 0; k < 16; k++) {
                    left->at[i][k] = widen(T{held.left[k]});
                    right->at[k][i] = widen(T{held.right[k]});
                }
            }
        });
        for (int i = 0; i < 8; i++)
            d[i] += product.at[2 * i + lane() / 16][lane() % 16];
    }
};

/* The same on RDNA 4, from AMD's matrix instruction calculator. */
struct Wmma12Isa {
    static constexpr bool in_this_pass = true;
    static constexpr int run = 8;

    template <typename T, typename Fragment>
    static void multiply(float *d, const Fragment &a, const Fragment &b)
    {
        const Exchange<Operands<8, 8>> lanes(Operands<8, 8>::of(&a, &b));
        const Square &product = product_of(16, [&](Square *left, Square *right) {
            for (int l = 0; l < 32; l++) {
                const Operands<8, 8> held = lanes[l];
                for (int i = 0; i < 8; i++) {
                    const int k = i / 4 * 8 + l / 16 * 4 + i % 4;
                    left->at[l % 16][k] = widen(T{held.left[i]});
                    right->at[k][l % 16] = widen(T{held.right[i]});
                }
            }
        });
        for (int i = 0; i < 8; i++)
            d[i] += product.at[lane() / 16 * 8 + i][lane() % 16];
    }
};

} // namespace moe::emulator
#endif
