/* Where slots go under expert parallelism. A thread writes one element. */
#include "backends/gpu/slots.h"
#include "backends/gpu/support/operands.h"

namespace moe
{
namespace
{

constexpr int threads = 256;

struct Params {
    Integers ids;
    const int32_t *homes, *row_to_slot;
    int32_t *out;
    int64_t experts, elements;

    /* Word 0 of a slot's home is its rank, and word 1 its expert's number there. */
    __device__ int home(int64_t token, int choice, int word) const
    {
        const int64_t id = ids.load_below(ids.at(token, choice), experts);
        return id < 0 ? -1 : homes[2 * id + word];
    }
};

__global__ void __launch_bounds__(threads) homes_kernel(const Params p)
{
    const int64_t element = int64_t(blockIdx.x) * threads + threadIdx.x;
    port::enter_kernel();
    if (element >= p.elements)
        return;
    const int top_k = p.ids.columns, choice = int(element % top_k);
    const int64_t line = element / top_k;
    int result = -1;
    if (!p.row_to_slot) {
        result = p.home(line, choice, 0);
        for (int earlier = 0; earlier < choice; earlier++)
            result = p.home(line, earlier, 0) == result ? -1 : result;
    } else if (p.row_to_slot[line] >= 0) {
        const int slot = p.row_to_slot[line], token = slot / top_k;
        if (p.home(token, choice, 0) == p.home(token, slot % top_k, 0))
            result = p.home(token, choice, 1);
    }
    p.out[element] = result;
}

} // namespace

moe_status homes(moe_launch *launch, const moe_homes_desc &desc)
{
    const Params params = {desc.ids,
                           data_of<int32_t>(desc.homes),
                           data_of<int32_t>(desc.row_to_slot),
                           data_of<int32_t>(desc.out),
                           desc.homes.shape[0],
                           desc.out.shape[0] * desc.out.shape[1]};
    return enqueue(launch, homes_kernel, {ceil_div(params.elements, threads), threads}, params);
}

} // namespace moe
