/* The PTX behind sm80/matrix.h. */
#ifndef MOE_CUDA_SM80_ISA_H
#define MOE_CUDA_SM80_ISA_H

#include "backends/gpu/support/types.h"

namespace moe::sm80
{

struct Isa {
    /* Sixteen bytes, or zeros. */
    __device__ static void copy(void *to, const void *from, bool exists)
    {
        asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
                     "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }"
                     :
                     : "r"(port::shared_address(to)), "l"(from), "r"(uint32_t(exists))
                     : "memory");
    }

    /* The same, of bytes whose neighbours will soon be read too. It has no hint to evict them
     * first, as ptxas 13.0 can make an illegal instruction of that. */
    __device__ static void copy_streamed(void *to, const void *from, bool exists)
    {
        asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
                     "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, absent; }"
                     :
                     : "r"(port::shared_address(to)), "l"(from), "r"(uint32_t(exists))
                     : "memory");
    }

    /* The first `bytes` of an aligned word, and zeros after them. */
    __device__ static void copy_word(void *to, const void *from, int bytes)
    {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;"
                     :
                     : "r"(port::shared_address(to)), "l"(from), "r"(bytes)
                     : "memory");
    }

    __device__ static void sync_warp()
    {
        __syncwarp();
    }

    __device__ static void commit()
    {
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    template <int Pending>
    __device__ static void wait()
    {
        asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
    }

    template <bool Transposed>
    __device__ static void ldmatrix(uint32_t *words, const void *row)
    {
        ldmatrix<Transposed>(port::shared_address(row), words);
    }

    template <bool Transposed>
    __device__ static void ldmatrix(uint32_t row, uint32_t *words)
    {
        if constexpr (Transposed)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "r"(row)
                         : "memory");
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "r"(row)
                         : "memory");
    }

    /* Sixteen bytes that will not be read again, but whose neighbours soon will. */
    __device__ static void load_once(uint32_t *words, const void *from)
    {
        asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(from));
    }

    /* The low halves of two words, or their high ones. */
    __device__ static uint32_t join_halves(uint32_t first, uint32_t second, bool high)
    {
        return __byte_perm(first, second, high ? 0x7632 : 0x5410);
    }

    /* One half of a word, twice. In this form, ptxas folds it into the instruction that uses it. */
    __device__ static uint32_t repeat_half(uint32_t word, bool high)
    {
        uint16_t halves[2];
        asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
        asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(high ? halves[1] : halves[0]));
        return word;
    }

    /* The low two bytes of a word, or its high two, each as a signed half. */
    __device__ static uint32_t extend_bytes(uint32_t word, bool high)
    {
        uint32_t pair;
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(high ? 0xb3a2 : 0x9180));
        return pair;
    }

    /* Each bit of `ones` where the mask has it set, and else that of `zeros`. The compiler would
     * make two instructions of this. */
    __device__ static uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros)
    {
        uint32_t bits;
        asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(ones), "r"(zeros), "r"(mask));
        return bits;
    }

    /* `bits`, flipped where both the word and the mask are set. This too is one instruction. */
    __device__ static uint32_t flip_masked(uint32_t word, uint32_t mask, uint32_t bits)
    {
        uint32_t flipped;
        asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(flipped) : "r"(word), "r"(mask), "r"(bits));
        return flipped;
    }

    /* Byte i is the one of the two words' eight that the selector's digit i names. */
    __device__ static uint32_t permute_bytes(uint32_t first, uint32_t second, uint32_t selector)
    {
        return __byte_perm(first, second, selector);
    }

    template <typename T>
    __device__ static uint32_t add_pairs(uint32_t a, uint32_t b)
    {
        uint32_t sum;
        if constexpr (is_same<T, f16>)
            asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
        else
            asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3f803f80u), "r"(b));
        return sum;
    }

    /* Subnormals are kept. */
    template <typename T>
    __device__ static uint32_t multiply_pairs(uint32_t a, uint32_t b)
    {
        uint32_t product;
        if constexpr (is_same<T, f16>)
            asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
        else
            asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
        return product;
    }

    template <typename T>
    __device__ static void mma(float *d, const uint32_t *a, const uint32_t *b)
    {
        if constexpr (is_same<T, f16>)
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
                         "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
        else
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
                         "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
};

} // namespace moe::sm80
#endif
