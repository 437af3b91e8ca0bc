#include "core/runtime/aliasing.h"

/* A tensor's dimensions longer than one, by rising stride. span[i] is the bytes under dimension i.
 */
typedef struct nest {
    int64_t stride[MOE_MAX_RANK];
    int64_t span[MOE_MAX_RANK + 1];
    int depth;
} nest;

static nest nest_of(const moe_tensor *tensor)
{
    nest result = {.span = {moe_dtype_bytes(tensor->dtype)}};
    int order[MOE_MAX_RANK];
    for (int i = 0; i < tensor->rank; i++) {
        if (tensor->shape[i] <= 1)
            continue;
        int at = result.depth++;
        for (; at > 0 && tensor->stride[order[at - 1]] > tensor->stride[i]; at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
    for (int i = 0; i < result.depth; i++) {
        result.stride[i] = tensor->stride[order[i]] * result.span[0];
        result.span[i + 1] = result.span[i] + (tensor->shape[order[i]] - 1) * result.stride[i];
    }
    return result;
}

/* Both repeat with the larger outer stride, or fit inside one step of it. So it is enough to
 * compare one step of `a` with the two steps of `b` that can reach it. */
/* NOLINTNEXTLINE(misc-no-recursion): each level removes a dimension */
static bool nests_meet(const nest *a, int a_depth, const nest *b, int b_depth, int64_t distance)
{
    if (distance >= a->span[a_depth] || distance <= -b->span[b_depth])
        return false;
    const int64_t a_step = a_depth ? a->stride[a_depth - 1] : 0;
    const int64_t b_step = b_depth ? b->stride[b_depth - 1] : 0;
    const int64_t step = a_step > b_step ? a_step : b_step;
    if (step == 0)
        return true;
    a_depth -= a_step == step;
    b_depth -= b_step == step;
    if (a->span[a_depth] > step || b->span[b_depth] > step)
        return true;
    const int64_t phase = (distance % step + step) % step;
    return nests_meet(a, a_depth, b, b_depth, phase) ||
           nests_meet(a, a_depth, b, b_depth, phase - step);
}

bool moe_may_overlap(const moe_tensor *a, const moe_tensor *b, int64_t distance)
{
    if (distance >= 0 ? distance >= moe_span_bytes(a) : distance <= -moe_span_bytes(b))
        return false;
    const nest first = nest_of(a);
    const nest second = nest_of(b);
    return nests_meet(&first, first.depth, &second, second.depth, distance);
}

bool moe_may_overlap_itself(const moe_tensor *tensor)
{
    const nest own = nest_of(tensor);
    for (int i = 0; i < own.depth; i++)
        if (own.stride[i] < own.span[i])
            return moe_elements(tensor) > 0;
    return false;
}
