/* A libFuzzer target. An input is a device name, or edits to the arguments and the data of one
 * valid call. The call may succeed or be refused, but it must stay inside the operands that it was
 * given, and write nothing if it is refused.
 *
 * Calls run on "fenced", the CPU driver with a can_address slot. All memory starts poisoned, and
 * that slot opens just the operands that core shows it. */
#include "calls.h"

#include "core/runtime/registry.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>

enum { FUSIONS = MOE_FUSE_NOTHING + 1, MOST_EDITS = 4, MOST_STRUCTS = 40 };

static moe_device *devices[FUSIONS];
static moe_buffer arena;
static calls unedited;
static moe_sizes sizes;
static void *owned[8]; /* what the library has allocated for itself */

typedef struct input {
    const uint8_t *next;
    const uint8_t *end;
} input;

static size_t draw(input *in, size_t end)
{
    size_t value = 0;
    for (size_t range = 1; range < end && in->next < in->end; range *= 256)
        value = value * 256 + *in->next++;
    return value % end;
}

static void **find_owned(const void *memory)
{
    for (size_t i = 0; i < COUNT(owned); i++)
        if (owned[i] == memory)
            return &owned[i];
    return NULL;
}

static moe_status allocate(void *device, int64_t bytes, void **memory, moe_message *why)
{
    const moe_status status = moe_driver_cpu_v1.allocate(device, bytes, memory, why);
    *find_owned(NULL) = *memory;
    return status;
}

static void release(void *device, void *memory)
{
    *find_owned(memory) = NULL;
    moe_driver_cpu_v1.free(device, memory);
}

static int32_t can_address(void *device, void *memory, int64_t offset, int64_t bytes)
{
    (void)device;
    if (find_owned(memory))
        return 1;
    const uint64_t start = (uintptr_t)memory + (uint64_t)offset - (uintptr_t)arena.memory;
    if ((uintptr_t)memory - (uintptr_t)arena.memory > (uint64_t)arena.bytes ||
        start > (uint64_t)arena.bytes || bytes > arena.bytes - (int64_t)start)
        return 0;
    ASAN_UNPOISON_MEMORY_REGION((char *)arena.memory + start, (size_t)bytes);
    return 1;
}

static void open_by_name(input *in)
{
    char *name = strndup((const char *)in->next, (size_t)(in->end - in->next));
    char *tier = strchr(name, ' ');
    if (tier)
        *tier++ = '\0';
    const moe_device_options options = {sizeof options, tier};
    moe_device *device = NULL;
    if ((moe_device_open(name, &options, &device) == MOE_OK) != (device != NULL))
        abort();
    moe_device_close(device);
    free(name);
}

/* A pointer to a struct cannot be checked, so an edit may only make it null or give it a target. */
/* clang-format off */
#define LINK(field, target) {offsetof(calls, field), &the.target}
static const struct link {
    size_t at;
    const void *target;
} links[] = {
    LINK(mlp.gate_up, gate_up), LINK(mlp.up, gate_up), LINK(mlp.down, down),
    LINK(mlp.activation, activation), LINK(mlp_grads.gate_up, gate_up_grads),
    LINK(mlp_grads.up, gate_up_grads), LINK(mlp_grads.down, down_grads),
    LINK(route.routing, routing), LINK(plan_args.plan, plan), LINK(plan_args.capacity, capacity),
    LINK(tiles.plan, plan), LINK(blocks.plan, plan), LINK(dispatch.plan, plan),
    LINK(gemm.plan, plan), LINK(gemm.projection, down), LINK(gemm_grads.projection, down_grads),
    LINK(activate.activation, activation), LINK(experts.experts, mlp),
    LINK(experts.capacity, capacity), LINK(experts_grads.experts, mlp_grads),
    LINK(layer.router, router), LINK(layer.routing, routing), LINK(layer.experts, mlp),
    LINK(layer.shared, mlp), LINK(layer.shared_gate, router), LINK(layer.capacity, capacity),
    LINK(layer_grads.router, router_grads), LINK(layer_grads.experts, mlp_grads),
    LINK(layer_grads.shared, mlp_grads), LINK(layer_grads.shared_gate, router_grads),
};
/* clang-format on */

/* Nor can a size that claims more than there is. These are structs that lie end to end. */
static void mend_sizes(void *structs, const void *valid, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += *(const uint64_t *)((const char *)valid + at)) {
        uint64_t *size = (uint64_t *)((char *)structs + at);
        *size = *size > bytes - at && *size < 1 << 20 ? bytes - at : *size;
    }
}

static void mend_pointers(const calls *valid)
{
    char *const bytes = (char *)&the;
    for (size_t i = 0; i < COUNT(links); i++) {
        const void **pointer = (const void **)(bytes + links[i].at);
        *pointer = *pointer ? links[i].target : NULL;
    }
    mend_sizes(&the, valid, sizeof the);
    the.context.device = valid->context.device;
    the.context.measure = NULL;
    the.context.trace = NULL;
    the.context.run_threads = NULL;
    the.context.threads = the.context.threads > 1 ? 1 : the.context.threads;
}

static uint64_t draw_value(input *in, bool *is_large)
{
    const uint64_t near = draw(in, 40) - 4;
    const size_t shift = draw(in, 256);
    *is_large |= shift < 64;
    return shift < 64 ? (UINT64_C(1) << shift) + near : near;
}

static void edit_data(input *in)
{
    const moe_tensor *const indices[] = {&unedited.experts.ids,      &unedited.plan.offsets,
                                         &unedited.plan.row_to_slot, &unedited.plan.slot_to_row,
                                         &unedited.plan.counts,      &unedited.route.logits};
    int32_t *data = indices[draw(in, COUNT(indices))]->memory;
    data += draw(in, 32);
    *data = (int32_t)draw_value(in, &(bool){false});
}

/* A struct and then a place in it, so that a mutation which keeps the first stays nearby. */
static size_t draw_place(input *in, const char *valid, size_t bytes, size_t width)
{
    size_t at = 0;
    for (size_t skips = draw(in, MOST_STRUCTS); skips > 0; skips--)
        at = (at + *(const uint64_t *)(valid + at)) % bytes;
    return at + width * draw(in, *(const uint64_t *)(valid + at) / width);
}

/* Returns whether a length may now be so large that the call would take too long to run. */
static bool edit(input *in, void *structs, const void *valid, size_t bytes)
{
    enum { NUDGE, SET_WORD, SET_HALF, COPY_TENSOR, SET_DATA, KINDS };
    bool is_large = false;
    for (int i = 0; i < MOST_EDITS && in->next < in->end; i++) {
        const size_t kind = draw(in, KINDS);
        const size_t width = kind == SET_HALF ? 4 : 8;
        const size_t at = draw_place(in, valid, bytes, width);
        char *to = (char *)structs + at;
        if (kind == NUDGE) {
            *(uint64_t *)to += draw(in, 2) ? 1 : UINT64_MAX;
        } else if (kind == COPY_TENSOR) { /* if both places hold one, this gives an optional one */
            const size_t from = draw_place(in, valid, bytes, width);
            if ((at > from ? at : from) + sizeof(moe_tensor) <= bytes)
                memcpy(to, (const char *)valid + from, sizeof(moe_tensor));
        } else if (kind == SET_DATA) {
            edit_data(in);
        } else {
            memcpy(to, &(uint64_t){draw_value(in, &is_large)}, width);
        }
    }
    return is_large;
}

/* The new operands borrow the memory of inputs, which may overlap. */
static void dress_gate_up(moe_dtype codes, int64_t rank)
{
    moe_projection *p = &the.gate_up;
    const int64_t *shape = p->weight.shape;
    void *memory = p->weight.memory;
    if (rank) {
        p->lora_a = moe_tensor_3d(memory, p->weight.dtype, shape[0], rank, shape[2]);
        p->lora_b = moe_tensor_3d(memory, p->weight.dtype, shape[0], shape[1], rank);
    }
    if (codes) {
        p->weight.dtype = codes;
        p->scales = codes == MOE_E2M1 ? moe_tensor_3d(memory, MOE_E8M0, shape[0], shape[1], 1)
                                      : moe_tensor_3d(memory, MOE_F32, shape[0], 1, 1);
        the.gate_up_grads.d_weight = (moe_tensor){0};
    }
}

static void draw_calls(input *in)
{
    const moe_dtype codes = (const moe_dtype[]){0, 0, MOE_E2M1, MOE_E4M3}[draw(in, 4)];
    call_shape shape = {.tokens = (int64_t)draw(in, 12)};
    shape.hidden = codes == MOE_E2M1 ? 32 : 1 + (int64_t)draw(in, 18);
    shape.width = 1 + (int64_t)draw(in, 9);
    shape.experts = 1 + (int64_t)draw(in, 6);
    shape.top_k = 1 + (int32_t)draw(in, 3);
    shape.dtype = (const moe_dtype[]){MOE_F32, MOE_BF16, MOE_F16}[draw(in, 3)];
    calls_reset_to(shape);
    dress_gate_up(codes, (int64_t)draw(in, 3));
    the.context.device = devices[draw(in, FUSIONS)];
    the.context.threads = 1;
    unedited = the;
}

static uint64_t close_fence(bool only_measures)
{
    const uint64_t checksum = calls_checksum();
    sizes = (moe_sizes){0};
    the.context.measure = only_measures ? &sizes : NULL;
    ASAN_POISON_MEMORY_REGION(arena.memory, (size_t)arena.bytes);
    return checksum;
}

static void judge(moe_status status, uint64_t checksum)
{
    ASAN_UNPOISON_MEMORY_REGION(arena.memory, (size_t)arena.bytes);
    if (sizes.workspace < 0 || sizes.saved < 0 || status == MOE_ERROR_DEVICE ||
        (status != MOE_OK && calls_checksum() != checksum))
        abort();
}

static void call_with_edits(input *in, call_kind kind)
{
    draw_calls(in);
    const bool is_large = edit(in, &the, &unedited, sizeof the);
    mend_pointers(&unedited);
    const uint64_t checksum = close_fence(is_large);
    judge(calls_make(kind), checksum);
}

static void exchange_with_edits(input *in)
{
    static int32_t placement[64];
    struct {
        moe_peers_args peers;
        moe_exchange_plan_args plan;
        moe_exchange_args trip;
    } valid = {0}, own;
    draw_calls(in);
    const moe_experts_args *of = &the.experts;
    const int32_t fixed = (int32_t)draw(in, 4);
    valid.peers = (moe_peers_args){sizeof valid.peers,
                                   NULL,
                                   (int32_t)the.bias.bias.shape[0],
                                   (int32_t)of->ids.shape[1],
                                   (int32_t)of->x.shape[1],
                                   of->x.dtype,
                                   fixed};
    valid.plan = (moe_exchange_plan_args){
        sizeof valid.plan, of->ids, {0}, the.blocks.num_tokens_post_padded, of->saved};
    valid.trip =
        (moe_exchange_args){sizeof valid.trip, of->x, .rows = the.combine.rows, .saved = of->saved};
    valid.trip.rows.shape[0] = fixed ? fixed : of->x.shape[0];
    valid.trip.refused = fixed ? valid.plan.dropped : (moe_tensor){0};
    own = valid;
    const bool is_large = edit(in, &own, &valid, sizeof own);
    mend_sizes(&own, &valid, sizeof own);
    own.peers.placement = own.peers.placement && own.peers.experts <= 64 ? placement : NULL;

    const moe_transport transport = {sizeof transport, 0, 1, .all_to_all = calls_copy_to_self};
    moe_peers *peers = NULL;
    moe_exchange *exchange = NULL;
    if (moe_peers_open(&the.context, &transport, &own.peers, &peers) == MOE_OK &&
        moe_exchange_open(peers, &exchange) == MOE_OK) {
        /* Withdrawing takes memory in proportion to these. */
        const bool is_costly =
            is_large || (int64_t)own.peers.hidden + own.peers.top_k + own.peers.rows_per_peer > 200;
        uint64_t checksum = close_fence(is_costly);
        judge(moe_exchange_plan(exchange, &the.context, &own.plan), checksum);
        checksum = close_fence(is_costly);
        judge(moe_exchange_send(exchange, &the.context, &own.trip), checksum);
        checksum = close_fence(is_costly);
        judge(moe_exchange_return(exchange, &the.context, &own.trip), checksum);
    }
    moe_exchange_close(exchange);
    moe_peers_close(peers);
}

/* Being off by one is the likeliest mistake, and too rare among random edits. */
static void nudge_every_word(void)
{
    for (call_kind kind = ROUTE; kind < CALL_KINDS; kind++)
        for (size_t at = 0; at < 2 * sizeof the; at += 8) {
            uint64_t *word = (uint64_t *)((char *)&the + at % sizeof the);
            if (at > 0 && *(uint64_t *)((char *)&unedited + at % sizeof the) == 0)
                continue;
            calls_reset();
            the.context.device = devices[MOE_FUSE_ALL];
            the.context.threads = 1;
            unedited = the;
            *word += at < sizeof the ? 1 : UINT64_MAX;
            mend_pointers(&unedited);
            const uint64_t checksum = close_fence(false);
            judge(calls_make(kind), checksum);
        }
}

int LLVMFuzzerInitialize(const int *count, char ***arguments)
{
    (void)count, (void)arguments;
    static moe_driver fenced;
    fenced = moe_driver_cpu_v1;
    fenced.name = "fenced";
    fenced.allocate = allocate;
    fenced.free = release;
    fenced.can_address = can_address;
    if (moe_driver_register(&fenced) != MOE_OK || calls_open(NULL))
        abort();
    for (moe_fusion fusion = 0; fusion < FUSIONS; fusion++) {
        const moe_device_options options = {sizeof options, .fusion = fusion};
        if (moe_device_open("fenced", &options, &devices[fusion]) != MOE_OK)
            abort();
    }
    arena = calls_arena();
    nudge_every_word();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input in = {data, data + size};
    const size_t kind = draw(&in, CALL_KINDS + 2);
    if (kind == CALL_KINDS)
        open_by_name(&in);
    else if (kind > CALL_KINDS)
        exchange_with_edits(&in);
    else
        call_with_edits(&in, (call_kind)kind);
    return 0;
}
