/* Laying operands out in guarded buffers. */
#include "block.h"

#include <string.h>

block *block_new(check *c, const char *name, block_role role, int64_t payload_bytes)
{
    block *b = ref_allocate(sizeof(block));
    *b = (block){.next = c->blocks, .name = name, .role = role};
    b->bytes = GUARD_BYTES + payload_bytes + GUARD_BYTES;
    b->image = memset(ref_allocate(b->bytes), GUARD_VALUE, (size_t)b->bytes);
    check_status(c, "moe_memory_allocate", moe_memory_allocate(c->device, b->bytes, &b->device));
    c->blocks = b;
    return b;
}

void *block_bare(check *c, int64_t bytes)
{
    block *b = ref_allocate(sizeof(block));
    const moe_status status = moe_memory_allocate(c->device, bytes, &b->device);
    c->skipped = status == MOE_ERROR_MEMORY;
    if (c->skipped)
        check_stop(c);
    check_status(c, "moe_memory_allocate", status);
    b->next = c->blocks;
    c->blocks = b;
    return b->device;
}

void block_free_newest(check *c)
{
    moe_memory_free(c->device, c->blocks->device);
    c->blocks = c->blocks->next;
}

static int64_t padded_length(placement place, int64_t length, int64_t element_bytes)
{
    const int64_t unit = 16 / element_bytes;
    if (place == ALIGNED)
        return (length + unit - 1) / unit * unit + unit;
    return place == ODD ? (length + 1) | 1 : length;
}

static operand operand_new(check *c, const char *name, block_role role, moe_dtype dtype,
                           extent shape, layout order)
{
    const int64_t element_bytes = ref_element_bytes(dtype);
    moe_tensor t = {.dtype = dtype, .rank = shape.rank};
    c->may_decline |= c->lacking >> dtype & 1;
    memcpy(t.shape, shape.size, sizeof shape.size);
    if (order == COLUMNS)
        t = moe_tensor_transpose(t);
    int64_t span = order == SPREAD ? 2 : 1;
    for (int d = shape.rank - 1; d >= 0; d--) {
        t.stride[d] = span;
        span *= t.shape[d];
        if (d > 0 && order != DENSE)
            span = padded_length(c->placement, span, element_bytes);
    }
    const int64_t lead = c->placement == ALIGNED ? 48 : c->placement == PACKED ? 0 : element_bytes;
    block *b = block_new(c, name, role, lead + span * element_bytes);
    t.memory = b->image;
    t.offset = GUARD_BYTES + lead;
    b->elements = t;

    operand made = {.name = name, .host = order == COLUMNS ? moe_tensor_transpose(t) : t};
    made.device = made.host;
    made.device.memory = b->device;
    return made;
}

operand input(check *c, const char *name, moe_dtype dtype, extent shape, layout order)
{
    return operand_new(c, name, BLOCK_INPUT, dtype, shape, order);
}

operand output(check *c, const char *name, moe_dtype dtype, extent shape, layout order)
{
    const operand made = operand_new(c, name, BLOCK_OUTPUT, dtype, shape, order);
    if (dtype == MOE_I32 || dtype == MOE_I64)
        fill_with(made.host, -77777); /* the guard bytes read as -1, which is often right */
    return made;
}

operand input_of(check *c, const char *name, moe_dtype dtype, extent shape, layout order,
                 const double *values)
{
    const operand made = input(c, name, dtype, shape, order);
    ref_store(made.host, (ref_matrix){.value = (double *)values});
    return made;
}

static moe_tensor array_input(check *c, const char *name, extent shape, ref_matrix values)
{
    return input_of(c, name, MOE_I32, shape, DENSE, values.value).device;
}

moe_plan plan_input(check *c, const ref_plan *plan)
{
    const ref_matrix inverse = plan->slot_to_row;
    moe_plan made = {.size = sizeof made};
    made.counts = array_input(c, "counts", dims1(plan->experts), plan->counts);
    made.offsets = array_input(c, "offsets", dims1(plan->experts + 1), plan->offsets);
    made.row_to_slot =
        array_input(c, "row_to_slot", dims1(plan->row_to_slot.columns), plan->row_to_slot);
    made.slot_to_row = array_input(c, "slot_to_row", dims2(inverse.rows, inverse.columns), inverse);
    return made;
}

moe_buffer saved_output(check *c)
{
    const block *b = block_new(c, "saved", BLOCK_SAVED, c->sizes.saved);
    return (moe_buffer){b->device, GUARD_BYTES, c->sizes.saved};
}

operand live_input(check *c, int64_t live)
{
    const double value = (double)live;
    return live ? input_of(c, "live_tokens", MOE_I32, dims1(1), DENSE, &value) : (operand){0};
}

int64_t live_count(int64_t live, int64_t tokens)
{
    return live < 0 ? 0 : live == 0 || live > tokens ? tokens : live;
}

moe_tensor first_rows(moe_tensor tensor, int64_t count)
{
    return ref_slice(tensor, 0, 0, count, 1);
}
