/* Splits routing weights into a factor for each expert and the rest. A work-group takes an expert.
 */
#include "backends/common/factor.h"
#include "backends/opencl/kernels/group.h"
#include "backends/opencl/kernels/row_map.h"

KERNEL(ITEMS)
void normalize_scales(MAP, TENSOR(scale), TENSOR(normalized), TENSOR(factors))
{
    local board b;
    OPEN_MAP;
    OPEN(scale);
    OPEN(normalized);
    OPEN(factors);
    const int expert = group_index();
    const long first = (long)first_row(map, expert) + item_index(),
               end = first_row(map, expert + 1);
    uint largest = MOE_LEAST_FACTOR_BITS;
    for (long row = first; row < end; row += ITEMS) {
        const uint bits = as_uint(load_weight(scale, slot_of(map, row)));
        largest = max(largest, MOE_FACTOR_BITS(bits));
    }
    const real factor = group_best(&b, ranked_of(as_float(largest), item_index())).value;
    if (item_index() == 0)
        store(factors, expert, factor);
    for (long row = first; row < end; row += ITEMS) {
        const int slot = slot_of(map, row);
        store(normalized, slot, ldexp(load_weight(scale, slot), -ilogb(factor)));
    }
}
