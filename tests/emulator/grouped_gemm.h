/* Stands in for CUTLASS's grouped GEMM, so that all that the tier puts around it can run. It reads
 * the same arrays, and refuses what the copy engine or CUTLASS would get wrong. */
#ifndef MOE_EMULATOR_GROUPED_GEMM_H
#define MOE_EMULATOR_GROUPED_GEMM_H

#include "backends/cuda/grouped/entries.h"

/* Those of its latest run, for a test to read. */
extern "C" int moe_emulator_persistent_blocks;

namespace moe::emulator
{

struct GroupedGemm {
    static constexpr int tier = port::tier_cutlass;

    static int64_t workspace_bytes(const Device &device)
    {
        return int64_t(device.multiprocessors) * 5 * 128;
    }

    static moe_status run(moe_launch *launch, const grouped::Problems &problems, int blocks)
    {
        if (blocks < 2 || blocks % 2 || blocks > device_of(launch).multiprocessors)
            return check("its blocks do not fit in pairs", "the grouped GEMM", launch->why);
        moe_emulator_persistent_blocks = blocks;
        memset(problems.workspace, 0xff, size_t(workspace_bytes(device_of(launch))));
        port::Error error = port::planted();
        for (int i = 0; i < problems.count && !error; i++)
            error = problems.shapes[i].m > 0 ? solve(problems, i) : port::success;
        return check(error, "the grouped GEMM", launch->why);
    }

    struct Trial {
        void *stream, *memory;

        port::Error begin(int64_t bytes)
        {
            return port::allocate(&memory, bytes);
        }

        void end() const
        {
            if (memory)
                port::release(memory);
        }
    };

  private:
    struct Matrix {
        void *start;
        int64_t stride;
        moe_dtype dtype;
        bool is_transposed;

        bool can_copy(int height, int width) const
        {
            const int size = size_of(dtype), length = is_transposed ? height : width;
            const auto bytes =
                int64_t(reinterpret_cast<uintptr_t>(start)) | (stride | length) * size;
            return bytes % 16 == 0 && stride >= length && height > 0 && width > 0;
        }

        int64_t at(int i, int j) const
        {
            return is_transposed ? j * stride + i : i * stride + j;
        }

        float load(int i, int j) const
        {
            return load_float<float>(start, dtype, at(i, j));
        }
    };

    static port::Error solve(const grouped::Problems &p, int own)
    {
        using grouped::Form;
        const auto matrix = [&](const grouped::Matrices &all, moe_dtype dtype, bool is_transposed) {
            return Matrix{all.start[own], all.stride[own], dtype, is_transposed};
        };
        const Matrix left = matrix(p.left, p.dtype, p.form == Form::reduction);
        const Matrix right = matrix(p.right, p.dtype, p.form == Form::rows);
        const Matrix out = matrix(p.out, p.out_dtype, false);
        const Matrix addend = p.addend.start ? matrix(p.addend, p.out_dtype, false) : out;
        const auto [m, n, k] = p.shapes[own];
        if (!left.can_copy(m, k) || !right.can_copy(k, n) || !out.can_copy(m, n) ||
            !addend.can_copy(m, n))
            return "a matrix is empty or misaligned";
        if (p.out_dtype != p.dtype && p.form != Form::reduction)
            return "no such kernel is built";
        const bool drops_last = fault == Fault::grouped && p.form == Form::reduction;
        for (int i = 0; i < m; i++) {
            for (int j = 0; j < n; j++) {
                float sum = 0;
                for (int step = 0; step < k - drops_last; step++)
                    sum += left.load(i, step) * right.load(step, j);
                sum = sum * (p.factors ? p.factors[own] : 1) +
                      (p.addend.start ? addend.load(i, j) : 0);
                store_float(out.start, out.dtype, out.at(i, j), sum);
            }
        }
        return port::success;
    }
};

} // namespace moe::emulator
#endif
