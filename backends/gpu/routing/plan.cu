/* The plan. With no capacity, or one that keeps the lowest slots, it is a single sort.
 *
 * The other policies sort once with nothing dropped, give each row a key, and let a thread count
 * the rows of its expert that rank before its own. A second sort then sees only the kept slots. */
#include "backends/gpu/routing/sort.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/maths.h"
#include "backends/gpu/support/row_map.h"

namespace moe
{
namespace
{

constexpr int threads = 256;

struct PolicyParams {
    RowMap map;     /* with nothing dropped */
    Floats weights; /* absent if first choices win */
    int capacity;
    uint64_t *keys;     /* by row */
    int32_t *kept_ids;  /* by slot: its expert, or -1 */
    int32_t *positions; /* by slot */
};

__global__ void __launch_bounds__(threads) keys_kernel(const PolicyParams p)
{
    port::enter_kernel();
    const int64_t i = int64_t(blockIdx.x) * threads + threadIdx.x;
    if (i < p.map.rows)
        p.kept_ids[i] = -1;
    if (!p.map.all_rows().holds(i))
        return;
    const int slot = p.map.slot_of(int(i));
    if (!p.weights.data)
        p.keys[i] = p.map.top_k - slot % p.map.top_k;
    else if (p.weights.dtype == MOE_F64)
        p.keys[i] =
            key_of_bits(static_cast<const uint64_t *>(p.weights.data)[p.weights.at_slot(slot)]);
    else
        p.keys[i] = key_of(p.weights.load_slot(slot, 0.0f));
}

__global__ void __launch_bounds__(threads) keep_kernel(const PolicyParams p)
{
    constexpr int batch = 64; /* between looks at whether the row has already lost */
    port::enter_kernel();
    const int64_t row = int64_t(blockIdx.x) * threads + threadIdx.x;
    if (!p.map.all_rows().holds(row))
        return;
    const int expert = p.map.expert_of(int(row));
    const Span rivals = p.map.rows_of(expert);
    const uint64_t key = p.keys[row];
    int position = 0;
    for (int64_t first = rivals.begin; first < rivals.end && position < p.capacity;
         first += batch) {
        const int end = int(lesser<int64_t>(first + batch, rivals.end));
#pragma unroll 8
        for (int rival = int(first); rival < end; rival++)
            position += rival < row ? p.keys[rival] >= key : p.keys[rival] > key;
    }
    if (position < p.capacity) {
        const int slot = p.map.slot_of(int(row));
        p.kept_ids[slot] = expert;
        p.positions[slot] = position;
    }
}

int64_t slots_of(const moe_plan_desc &desc)
{
    return desc.ids.shape[0] * desc.ids.shape[1];
}

bool ranks_slots(const moe_plan_desc &desc)
{
    return desc.capacity > 0 && desc.keep != MOE_KEEP_LOWEST_SLOT;
}

/* The keys, then kept_ids, positions, row_to_slot and offsets. */
int64_t policy_scratch(const moe_plan_desc &desc)
{
    return ranks_slots(desc) ? 20 * slots_of(desc) + 4 * (desc.experts + 1) : 0;
}

moe_status plan_by_policy(moe_launch *launch, const moe_plan_desc &desc, const Sort &whole)
{
    const int64_t slots = whole.slots;
    PolicyParams policy = {};
    policy.keys = scratch_of<uint64_t>(launch);
    policy.kept_ids = reinterpret_cast<int32_t *>(policy.keys + slots);
    policy.positions = policy.kept_ids + slots;
    policy.capacity = desc.capacity;
    if (desc.keep == MOE_KEEP_LARGEST_WEIGHT)
        policy.weights = desc.weights;

    Sort first = whole;
    first.capacity = INT32_MAX;
    first.padded = false;
    first.counts = first.slot_to_row = nullptr;
    policy.map.row_to_slot = first.row_to_slot = policy.positions + slots;
    policy.map.offsets = first.offsets = first.row_to_slot + slots;
    policy.map.rows = whole.slots;
    policy.map.experts = whole.experts;
    policy.map.top_k = whole.ids.columns;

    Sort second = whole;
    second.ids.data = policy.kept_ids;
    second.ids.dtype = MOE_I32;
    second.ids.stride[0] = second.ids.columns;
    second.ids.stride[1] = 1;
    second.expert_map = nullptr;
    second.id_limit = whole.experts;
    second.positions = whole.padded ? policy.positions : nullptr;
    second.demand = second.dropped = nullptr;

    const Grid grid = {ceil_div(slots, threads), threads};
    moe_status status = sort_slots(launch, first);
    if (status == MOE_OK)
        status = enqueue(launch, keys_kernel, grid, policy);
    if (status == MOE_OK)
        status = enqueue(launch, keep_kernel, grid, policy);
    return status != MOE_OK ? status : sort_slots(launch, second);
}

} // namespace

int64_t plan_scratch(const moe_plan_desc &desc)
{
    return policy_scratch(desc) + sort_scratch(slots_of(desc), desc.experts);
}

moe_status plan(moe_launch *launch, const moe_plan_desc &desc)
{
    Sort sort = {};
    sort.tokens = Tokens(desc.live_tokens, desc.ids.shape[0]);
    sort.ids = desc.ids;
    sort.expert_map = data_of<int32_t>(desc.expert_map);
    sort.id_limit = sort.expert_map ? desc.expert_map.shape[0] : desc.experts;
    sort.slots = int32_t(slots_of(desc));
    sort.experts = desc.experts;
    sort.capacity = sort.counted_capacity = desc.capacity > 0 ? desc.capacity : INT32_MAX;
    sort.padded = desc.padded != 0;
    sort.counts = data_of<int32_t>(desc.counts);
    sort.demand = data_of<int32_t>(desc.demand);
    sort.dropped = data_of<int32_t>(desc.dropped);
    sort.slot_to_row = data_of<int32_t>(desc.slot_to_row);
    sort.offsets = data_of<int32_t>(desc.offsets);
    sort.row_to_slot = data_of<int32_t>(desc.row_to_slot);
    sort.histograms = scratch_of<int32_t>(launch) + policy_scratch(desc) / 4;
    return ranks_slots(desc) ? plan_by_policy(launch, desc, sort) : sort_slots(launch, sort);
}

} // namespace moe
