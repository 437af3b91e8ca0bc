/* Pushing a layer's weights out of the caches, as the other layers of a model do between two of its
 * calls. It sums the rows of a buffer larger than any cache, which leaves nothing to write back. */
#include "bench.h"

#include <stdlib.h>
#include <string.h>

enum { ROW_FLOATS = 2048, ROWS_A_SUM = 64, SUMS = 1024, BUFFER_ROWS = SUMS * ROWS_A_SUM };

static const int64_t row_bytes = ROW_FLOATS * sizeof(float);

/* Pages that were never written would all be one page of zeros. */
static moe_status fill(moe_device *device, const moe_combine_args *args)
{
    static int32_t words[BUFFER_ROWS];
    for (int32_t row = 0; row < BUFFER_ROWS; row++)
        words[row] = row;
    moe_status status = moe_memory_upload(device, NULL, args->index.memory, 0, words, sizeof words);
    for (int32_t i = 0; i < BUFFER_ROWS; i++)
        memcpy(&words[i], &(float){(float)i}, sizeof(float));
    for (int64_t at = 0; status == MOE_OK && at < BUFFER_ROWS * row_bytes; at += sizeof words)
        status = moe_memory_upload(device, NULL, args->rows.memory, at, words, sizeof words);
    return status;
}

moe_status eviction_open(moe_device *device, int32_t threads, eviction *e)
{
    moe_sizes sizes = {0};
    *e = (eviction){{.size = sizeof e->context, .device = device, .threads = threads},
                    {.size = sizeof e->args,
                     .rows = moe_tensor_2d(NULL, MOE_F32, BUFFER_ROWS, ROW_FLOATS),
                     .index = moe_tensor_2d(NULL, MOE_I32, SUMS, ROWS_A_SUM),
                     .y = moe_tensor_2d(NULL, MOE_F32, SUMS, ROW_FLOATS)}};
    e->context.measure = &sizes;
    moe_status status = evict(e);
    e->context.measure = NULL;
    e->context.workspace.bytes = sizes.workspace;
    void **const memories[] = {&e->args.rows.memory, &e->args.index.memory, &e->args.y.memory,
                               &e->context.workspace.memory};
    const int64_t bytes[] = {BUFFER_ROWS * row_bytes, BUFFER_ROWS * sizeof(int32_t),
                             SUMS * row_bytes, sizes.workspace};
    for (int i = 0; status == MOE_OK && i < 4; i++)
        status = moe_memory_allocate(device, bytes[i], memories[i]);
    return status == MOE_OK ? fill(device, &e->args) : status;
}

moe_status evict(const eviction *e)
{
    return moe_combine_forward(&e->context, &e->args);
}

void eviction_close(const eviction *e)
{
    void *const memories[] = {e->args.rows.memory, e->args.index.memory, e->args.y.memory,
                              e->context.workspace.memory};
    for (int i = 0; i < 4; i++)
        moe_memory_free(e->context.device, memories[i]);
}
