/* A complete driver that fills only the required slots. Its "device" is the host's memory and one
 * thread. docs/porting.md walks through it. */
#include <moe/driver.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Devices --------------------------------------------------------------------------------- */

static moe_status count(void *native_context, int32_t *devices, moe_message *why)
{
    *devices = 1;
    return MOE_OK;
}

static moe_status describe(void *native_context, int32_t index, moe_device_info *info,
                           moe_message *why)
{
    info->dtypes = 1 << MOE_F32 | 1 << MOE_BF16 | 1 << MOE_I32 | 1 << MOE_I64;
    info->compute_units = 1;
    (void)snprintf(info->name, sizeof info->name, "Tiny example device");
    (void)snprintf(info->tiers, sizeof info->tiers, "portable");
    return MOE_OK;
}

static moe_status open_device(const moe_open_args *args, void **device, moe_message *why)
{
    *device = NULL; /* it has no state */
    return MOE_OK;
}

static void close_device(void *device)
{
}

/* ---- Memory. Core never looks inside a handle. ----------------------------------------------- */

typedef struct handle {
    char *bytes;
} handle;

static char *address(void *memory, int64_t offset)
{
    return ((handle *)memory)->bytes + offset;
}

static moe_status allocate(void *device, int64_t bytes, void **memory, moe_message *why)
{
    const size_t unit = MOE_BUFFER_ALIGNMENT;
    handle *made = malloc((size_t)bytes + 2 * unit);
    if (!made) {
        (void)snprintf(why->text, sizeof why->text, "out of memory");
        return MOE_ERROR_MEMORY;
    }
    made->bytes = (char *)made + 2 * unit - (uintptr_t)made % unit;
    *memory = made;
    return MOE_OK;
}

static void release(void *device, void *memory)
{
    free(memory);
}

static moe_status upload(moe_launch *launch, void *memory, int64_t offset, const void *host,
                         int64_t bytes)
{
    memcpy(address(memory, offset), host, (size_t)bytes);
    return MOE_OK;
}

static moe_status download(moe_launch *launch, void *host, void *memory, int64_t offset,
                           int64_t bytes)
{
    memcpy(host, address(memory, offset), (size_t)bytes);
    return MOE_OK;
}

static moe_status synchronize(moe_launch *launch)
{
    return MOE_OK;
}

/* ---- Elements and rows ----------------------------------------------------------------------- */

static double load(const moe_tensor *t, int64_t element)
{
    const void *data = address(t->memory, t->offset);
    if (t->dtype == MOE_F32)
        return ((const float *)data)[element];
    const uint32_t bits = (uint32_t)((const uint16_t *)data)[element] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void store(const moe_tensor *t, int64_t element, float value)
{
    void *data = address(t->memory, t->offset);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (t->dtype == MOE_F32)
        ((float *)data)[element] = value;
    else /* to nearest even */
        ((uint16_t *)data)[element] =
            value != value ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Offsets may be a caller's own, so they are clamped. Without them, expert 0 has every row. */
static int64_t first_row(const moe_row_map *map, int64_t expert)
{
    if (!map->offsets.dtype)
        return expert > 0 ? map->rows : 0;
    const int32_t row = ((int32_t *)address(map->offsets.memory, map->offsets.offset))[expert];
    return row < 0 ? 0 : row > map->rows ? map->rows : row;
}

/* ---- The two plain GEMMs --------------------------------------------------------------------- */

static int32_t query(void *device, moe_op op, const moe_desc *desc, moe_answer *answer)
{
    *answer = (moe_answer){op == MOE_OP_ROW_GEMM ? "portable/row_gemm" : "portable/reduce_gemm", 0};
    return desc->extras == 0 && (op == MOE_OP_ROW_GEMM || op == MOE_OP_REDUCE_GEMM);
}

/* out[r] = weight[e] * in[r] */
static moe_status row_gemm(moe_launch *launch, const moe_row_gemm_desc *desc)
{
    const moe_tensor *in = &desc->in, *w = &desc->weight, *out = &desc->out;
    for (int64_t e = 0; e < w->shape[0]; e++)
        for (int64_t r = first_row(&desc->map, e); r < first_row(&desc->map, e + 1); r++)
            for (int64_t n = 0; n < w->shape[1]; n++) {
                double sum = 0;
                for (int64_t k = 0; k < w->shape[2]; k++)
                    sum += load(in, r * in->stride[0] + k) *
                           load(w, e * w->stride[0] + n * w->stride[1] + k * w->stride[2]);
                store(out, r * out->stride[0] + n, (float)sum);
            }
    return MOE_OK;
}

/* out[e] (+)= the sum over expert e's rows of left[r] (x) right[r] */
static moe_status reduce_gemm(moe_launch *launch, const moe_reduce_gemm_desc *desc)
{
    const moe_tensor *left = &desc->left, *right = &desc->right, *out = &desc->out;
    for (int64_t e = 0; e < out->shape[0]; e++) {
        const int64_t first = first_row(&desc->map, e), end = first_row(&desc->map, e + 1);
        for (int64_t m = 0; m < out->shape[1]; m++)
            for (int64_t n = 0; n < out->shape[2]; n++) {
                const int64_t at = e * out->stride[0] + m * out->stride[1] + n * out->stride[2];
                double sum = desc->accumulate ? load(out, at) : 0;
                for (int64_t r = first; r < end; r++)
                    sum +=
                        load(left, r * left->stride[0] + m) * load(right, r * right->stride[0] + n);
                store(out, at, (float)sum);
            }
    }
    return MOE_OK;
}

MOE_API const moe_driver moe_driver_tiny_v1 = {.size = sizeof(moe_driver),
                                               .name = "tiny",
                                               .count = count,
                                               .describe = describe,
                                               .open = open_device,
                                               .close = close_device,
                                               .allocate = allocate,
                                               .free = release,
                                               .upload = upload,
                                               .download = download,
                                               .synchronize = synchronize,
                                               .query = query,
                                               .row_gemm = row_gemm,
                                               .reduce_gemm = reduce_gemm};
