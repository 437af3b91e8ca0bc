#include "core/ops/fp8_arithmetic.h"

#include "core/gemm/fusion.h"
#include "core/gemm/projection.h"

#include <stdio.h>

enum { ALIGNMENT = 16 };

/* Codes and then scales take the place of the 16-bit activations, so that the workspace is no
 * smaller than that of a smaller batch, which may not be quantised. */
static void quantise_between(moe_row_gemm_desc *first, moe_row_gemm_desc *second)
{
    const moe_tensor a = first->out;
    moe_tensor scales = moe_reshape(a, a.shape[0], moe_divide_up(a.shape[1], MOE_FP8_RUN));
    scales.dtype = MOE_F32;
    scales.offset += a.shape[0] * a.shape[1];
    first->out.dtype = second->in.dtype = MOE_E4M3;
    first->out_scales = second->in_scales = scales;
}

static void check_alignment(moe_call *call, const char *name, const moe_tensor *weight)
{
    if (((uintptr_t)weight->memory + (uintptr_t)weight->offset) % ALIGNMENT != 0)
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, name,
                   "under MOE_ALLOW_FP8, expected an address that is a multiple of %d", ALIGNMENT);
}

static bool is_fp8_or_mxfp4(const moe_projection *projection)
{
    return projection->format == MOE_FORMAT_FP8 || projection->format == MOE_FORMAT_MXFP4;
}

/* Returns why it is not used, or null. */
static const char *try_it(moe_call *call, const moe_mlp_checked *mlp, moe_row_gemm_desc *first,
                          moe_row_gemm_desc *second)
{
    if (!is_fp8_or_mxfp4(&mlp->gate_up) || !is_fp8_or_mxfp4(&mlp->down))
        return "the weights are neither FP8 nor MXFP4";
    if (moe_mlp_has_adapters(mlp))
        return "there are adapters";
    if (mlp->width % ALIGNMENT != 0)
        return "the experts' width is not a multiple of 16";
    moe_row_gemm_desc gate_up = *first, down = *second;
    quantise_between(&gate_up, &down);
    if (!moe_row_gemm_is_taken_whole(call, moe_projection_gemm(gate_up, &mlp->gate_up, &mlp->up)) ||
        !moe_row_gemm_is_taken_whole(call, moe_projection_gemm(down, &mlp->down, NULL)))
        return "this device has no faster kernel for these weights and this batch";
    check_alignment(call, "gate_up.weight", &mlp->gate_up.weight);
    check_alignment(call, "up.weight", &mlp->up.weight);
    check_alignment(call, "down.weight", &mlp->down.weight);
    *first = gate_up;
    *second = down;
    return NULL;
}

bool moe_takes_fp8_arithmetic(moe_call *call, const moe_mlp_checked *mlp, moe_row_gemm_desc first,
                              moe_row_gemm_desc second)
{
    return call->context.flags & MOE_ALLOW_FP8 && !try_it(call, mlp, &first, &second);
}

/* A workspace must serve every smaller batch, whose weights may be dequantised. So it is sized for
 * the GEMMs without FP8 arithmetic too. */
static void leave_room_for_plain(moe_call *call, const moe_mlp_checked *mlp,
                                 moe_row_gemm_desc first, moe_row_gemm_desc second)
{
    const int64_t mark = call->top;
    moe_project(call, "gate_up", first, &mlp->gate_up, &mlp->up);
    second.out = moe_take(call, second.out.dtype, second.out.shape[0], second.out.shape[1]);
    moe_project(call, "down", second, &mlp->down, NULL);
    call->top = mark;
}

void moe_try_fp8_arithmetic(moe_call *call, const moe_mlp_checked *mlp, moe_row_gemm_desc *first,
                            moe_row_gemm_desc *second)
{
    if (!(call->context.flags & MOE_ALLOW_FP8) || first->map.rows == 0)
        return;
    const moe_device *device = call->context.device;
    const moe_row_gemm_desc plain[] = {*first, *second};
    const char *why_not = try_it(call, mlp, first, second);
    const bool has_mxfp4 =
        mlp->gate_up.format == MOE_FORMAT_MXFP4 || mlp->down.format == MOE_FORMAT_MXFP4;
    if (!why_not && has_mxfp4 && call->rehearsing)
        leave_room_for_plain(call, mlp, plain[0], plain[1]);
    if (why_not && device->log && !call->rehearsing)
        (void)fprintf(stderr, "libmoe: %s:%d uses no FP8 arithmetic, as %s\n", device->info.backend,
                      device->info.index, why_not);
}
