#include "core/runtime/staging.h"

#include "core/runtime/slots.h"
#include "core/runtime/tensor.h"

#include <stdio.h>
#include <string.h>

enum { MOST_TENSORS = 10 };

#define MEMBER(op, slot, kernel, descriptor) descriptor slot;
typedef union any_desc {
    MOE_EACH_SLOT(MEMBER)
} any_desc;

/* Where a descriptor's tensors lie: its outputs first, and 0 after the last. */
typedef struct layout {
    size_t bytes;
    int outputs;
    size_t tensors[MOST_TENSORS + 1];
} layout;

#define BYTES(kind) sizeof(((any_desc *)0)->kind)
#define AT(field) offsetof(any_desc, field)
#define AT_MAP(kind)                                                                               \
    AT(kind.map.offsets), AT(kind.map.row_to_slot), AT(kind.map.slot_to_row) /* NOLINT */

/* clang-format off */
static const layout layouts[MOE_OP_COUNT] = {
    [MOE_OP_ROUTE] = {BYTES(route), 2, {AT(route.ids), AT(route.weights),
        AT(route.logits), AT(route.bias), AT(route.given_ids), AT(route.live_tokens)}},
    [MOE_OP_ROUTE_GRAD] = {BYTES(route), 1, {AT(route.d_logits),
        AT(route.logits), AT(route.bias), AT(route.given_ids), AT(route.live_tokens),
        AT(route.ids), AT(route.d_weights), AT(route.addend)}},
    [MOE_OP_LOSSES] = {BYTES(losses), 2, {AT(losses.balance_loss), AT(losses.z_loss),
        AT(losses.logits), AT(losses.counts), AT(losses.live_tokens)}},
    [MOE_OP_LOSSES_GRAD] = {BYTES(losses), 1, {AT(losses.d_logits),
        AT(losses.balance_loss), AT(losses.z_loss), AT(losses.logits), AT(losses.counts),
        AT(losses.live_tokens)}},
    [MOE_OP_BIAS] = {BYTES(bias), 1, {AT(bias.bias), AT(bias.counts)}},
    [MOE_OP_PLAN] = {BYTES(plan), 6, {AT(plan.counts), AT(plan.demand), AT(plan.dropped),
        AT(plan.offsets), AT(plan.row_to_slot), AT(plan.slot_to_row),
        AT(plan.ids), AT(plan.weights), AT(plan.expert_map), AT(plan.live_tokens)}},
    [MOE_OP_TILES] = {BYTES(tiles), 2, {AT(tiles.token_offs_pad), AT(tiles.block_pid_map),
        AT_MAP(tiles)}},
    [MOE_OP_BLOCKS] = {BYTES(blocks), 3, {AT(blocks.sorted_token_ids), AT(blocks.expert_ids),
        AT(blocks.num_tokens_post_padded), AT_MAP(blocks)}},
    [MOE_OP_GATHER] = {BYTES(gather), 1, {AT(gather.out),
        AT_MAP(gather), AT(gather.in), AT(gather.bias), AT(gather.addend), AT(gather.scale)}},
    [MOE_OP_DISPATCH] = {BYTES(dispatch), 1, {AT(dispatch.rows),
        AT(dispatch.row_to_slot), AT(dispatch.x)}},
    [MOE_OP_COMBINE] = {BYTES(combine), 1, {AT(combine.y),
        AT(combine.rows), AT(combine.index), AT(combine.weights), AT(combine.addend),
        AT(combine.live_tokens)}},
    [MOE_OP_COMBINE_GRAD] = {BYTES(combine_grad), 3, {AT(combine_grad.d_rows),
        AT(combine_grad.d_weights), AT(combine_grad.product),
        AT(combine_grad.rows), AT(combine_grad.index), AT(combine_grad.weights),
        AT(combine_grad.d_y)}},
    [MOE_OP_ROW_DOT] = {BYTES(row_dot), 1, {AT(row_dot.out),
        AT_MAP(row_dot), AT(row_dot.left), AT(row_dot.right), AT(row_dot.addend)}},
    [MOE_OP_COLUMN_SUM] = {BYTES(column_sum), 1, {AT(column_sum.out),
        AT_MAP(column_sum), AT(column_sum.in), AT(column_sum.scale)}},
    [MOE_OP_ACTIVATION] = {BYTES(activation), 1, {AT(activation.a),
        AT_MAP(activation), AT(activation.z)}},
    [MOE_OP_ACTIVATION_GRAD] = {BYTES(activation_grad), 3, {AT(activation_grad.d_z),
        AT(activation_grad.scaled_a), AT(activation_grad.d_scale),
        AT_MAP(activation_grad), AT(activation_grad.z), AT(activation_grad.d_a),
        AT(activation_grad.scale)}},
    [MOE_OP_FILL] = {BYTES(fill), 1, {AT(fill.out), AT_MAP(fill)}},
    [MOE_OP_WIDEN] = {BYTES(widen), 1, {AT(widen.out),
        AT(widen.map.offsets), AT(widen.weight), AT(widen.scaling.scales),
        AT(widen.encoding.zero_points), AT(widen.encoding.tensor_scale)}},
    [MOE_OP_HOMES] = {BYTES(homes), 1, {AT(homes.out),
        AT(homes.ids), AT(homes.homes), AT(homes.row_to_slot)}},
    [MOE_OP_NORMALIZE] = {BYTES(normalize), 2, {AT(normalize.normalized), AT(normalize.factors),
        AT_MAP(normalize), AT(normalize.scale)}},
};
/* clang-format on */

static moe_tensor *tensor_at(any_desc *desc, size_t offset)
{
    return (moe_tensor *)((char *)desc + offset);
}

/* Writes back the elements alone: the gaps between them may be another tensor's. */
static moe_status upload(const moe_device *device, moe_launch *launch, moe_tensor to,
                         const char *host)
{
    const int64_t size = moe_dtype_bytes(to.dtype);
    const int64_t elements = moe_elements(&to);
    const int64_t row = to.stride[to.rank - 1] == 1 ? to.shape[to.rank - 1] : 1;
    const int64_t run = elements * size == moe_span_bytes(&to) ? elements : row;
    moe_status status = MOE_OK;
    for (int64_t first = 0; first < elements && status == MOE_OK; first += run) {
        int64_t at = 0;
        for (int64_t i = to.rank - 1, rest = first; i >= 0; rest /= to.shape[i--])
            at += rest % to.shape[i] * to.stride[i] * size;
        status = device->driver.upload(launch, to.memory, to.offset + at, host + at, run * size);
    }
    return status;
}

static moe_status run_on_host(const moe_device *host, moe_op op, const moe_launch *outer,
                              const any_desc *desc)
{
    moe_answer answer = {0};
    if (!host->driver.query(host->state, op, (const moe_desc *)desc, &answer)) {
        (void)snprintf(outer->why->text, sizeof outer->why->text, "the CPU driver declined it");
        return MOE_ERROR_UNSUPPORTED;
    }
    moe_launch launch = {.device = host->state,
                         .scratch = {.bytes = answer.scratch_bytes},
                         .why = outer->why,
                         .kernel = answer.kernel,
                         .threads = outer->threads,
                         .run_threads = outer->run_threads,
                         .run_threads_user = outer->run_threads_user};
    moe_status status = MOE_OK;
    if (answer.scratch_bytes > 0)
        status = host->driver.allocate(host->state, answer.scratch_bytes, &launch.scratch.memory,
                                       launch.why);
    if (status == MOE_OK)
        status = moe_op_run(&host->driver, op, &launch, desc);
    if (launch.scratch.memory)
        host->driver.free(host->state, launch.scratch.memory);
    return status;
}

moe_status moe_stage_on_host(const moe_device *device, moe_op op, moe_launch *launch,
                             const moe_desc *desc)
{
    const layout *where = &layouts[op];
    const moe_device *host = device->host;
    any_desc staged;
    memcpy(&staged, desc, where->bytes);

    /* Outputs are downloaded too, as a kernel may add to them or leave parts alone. */
    moe_tensor original[MOST_TENSORS] = {{0}};
    void *copy[MOST_TENSORS] = {0};
    moe_status status = MOE_OK;
    for (int i = 0; where->tensors[i] && status == MOE_OK; i++) {
        moe_tensor *tensor = tensor_at(&staged, where->tensors[i]);
        const int64_t bytes = moe_span_bytes(tensor);
        if (bytes == 0)
            continue;
        status = host->driver.allocate(host->state, bytes, &copy[i], launch->why);
        if (status == MOE_OK)
            status =
                device->driver.download(launch, copy[i], tensor->memory, tensor->offset, bytes);
        original[i] = *tensor;
        tensor->memory = copy[i];
        tensor->offset = 0;
    }
    if (status == MOE_OK)
        status = run_on_host(host, op, launch, &staged);
    for (int i = 0; i < MOST_TENSORS; i++) {
        if (copy[i] && i < where->outputs && status == MOE_OK)
            status = upload(device, launch, original[i], copy[i]);
        if (copy[i])
            host->driver.free(host->state, copy[i]);
    }
    return status;
}
