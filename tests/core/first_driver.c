/* A driver that behaves as those built against libmoe 0.1.0 do. It declines the extras that came
 * later, but takes any other descriptor for what that version could have sent: it reads every
 * quantised weight that is not MOE_E2M1 as FP8 with fp32 scales. The CPU driver does its work. */
#include <moe/driver.h>

#include <stdio.h>

extern const moe_driver moe_driver_cpu_v1;

enum { FIRST_EXTRAS = 2 * MOE_EXTRA_QUANTIZED - 1 };

static int32_t query(void *device, moe_op op, const moe_desc *desc, moe_answer *answer)
{
    const moe_row_gemm_desc *gemm = (const moe_row_gemm_desc *)desc;
    /* As a GPU does, it leaves many rows of a quantised weight to `widen`. */
    const int has_many_rows =
        op == MOE_OP_ROW_GEMM && desc->extras & MOE_EXTRA_QUANTIZED && gemm->map.rows > 32;
    return !(desc->extras & ~(uint32_t)FIRST_EXTRAS) && !has_many_rows &&
           moe_driver_cpu_v1.query(device, op, desc, answer);
}

static int would_misread(const moe_tensor *weight, const moe_scaling *scaling)
{
    const int is_mxfp4 =
        weight->dtype == MOE_E2M1 && scaling->scales.dtype == MOE_E8M0 && scaling->block_in == 32;
    const int is_fp8 = weight->dtype == MOE_E4M3 && scaling->scales.dtype == MOE_F32;
    return !is_mxfp4 && !is_fp8;
}

static moe_status misread(moe_launch *launch)
{
    (void)snprintf(launch->why->text, sizeof launch->why->text, "it would have misread the weight");
    return MOE_ERROR_DEVICE;
}

static moe_status row_gemm(moe_launch *launch, const moe_row_gemm_desc *desc)
{
    const int differ =
        desc->weight2.dtype && (desc->weight2.dtype != desc->weight.dtype ||
                                would_misread(&desc->weight2, &desc->scaling2) ||
                                desc->scaling2.block_out != desc->scaling.block_out ||
                                desc->scaling2.block_in != desc->scaling.block_in);
    if (desc->head.extras & MOE_EXTRA_QUANTIZED &&
        (would_misread(&desc->weight, &desc->scaling) || differ))
        return misread(launch);
    return moe_driver_cpu_v1.row_gemm(launch, desc);
}

static moe_status widen(moe_launch *launch, const moe_widen_desc *desc)
{
    return would_misread(&desc->weight, &desc->scaling) ? misread(launch)
                                                        : moe_driver_cpu_v1.widen(launch, desc);
}

static moe_status describe(void *native_context, int32_t index, moe_device_info *info,
                           moe_message *why)
{
    const moe_status status = moe_driver_cpu_v1.describe(native_context, index, info, why);
    info->is_gpu = 1;
    return status;
}

MOE_API moe_driver moe_driver_first_v1;

__attribute__((constructor)) static void fill_in(void)
{
    moe_driver *driver = &moe_driver_first_v1;
    *driver = moe_driver_cpu_v1;
    driver->size = offsetof(moe_driver, homes) + sizeof driver->homes;
    driver->name = "first";
    driver->describe = describe;
    driver->query = query;
    driver->row_gemm = row_gemm;
    driver->widen = widen;
}
