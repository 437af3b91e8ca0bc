/* Random inputs. Each number is a hash of its position, so threads do not change them. */
#include "harness.h"

#include <math.h>

static uint64_t scramble(uint64_t x)
{
    for (int round = 0; round < 3; round++)
        x = (x ^ x >> 31) * 0xd1342543de82ef95u + 1;
    return x;
}

static double unit_at(uint64_t position)
{
    return (double)(int64_t)(scramble(position) >> 11) * 0x1p-53;
}

double draw_unit(check *c)
{
    return unit_at(c->seed++);
}

int64_t draw_below(check *c, int64_t end)
{
    return (int64_t)(draw_unit(c) * (double)end);
}

/* Moves a random choice of `count` of the items to their front. */
static void shuffle(check *c, int64_t *items, int64_t total, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        const int64_t other = i + draw_below(c, total - i);
        const int64_t held = items[i];
        items[i] = items[other];
        items[other] = held;
    }
}

int64_t *draw_permutation(check *c, int64_t count)
{
    int64_t *items = ref_allocate(count * (int64_t)sizeof(int64_t));
    for (int64_t i = 0; i < count; i++)
        items[i] = i;
    shuffle(c, items, count, count);
    return items;
}

/* A normal number with the mean and the variance of unit_at's, by the Box-Muller transform. */
static double normal_at(uint64_t position)
{
    const double radius = sqrt(-2 * log(1 - unit_at(position)) / 12);
    return 0.5 + radius * cos(6.283185307179586 * unit_at(~position));
}

static void draw_from(check *c, double (*at)(uint64_t), moe_tensor host, double low, double high,
                      double step)
{
    if (!host.dtype)
        return;
    moe_tensor t = ref_as_3d(host);
    if (t.stride[1] == 1)
        t = moe_tensor_transpose(t);
    const int64_t rows = t.shape[0] * t.shape[1];
    const uint64_t seed = scramble(c->seed++);
#pragma omp parallel for if (rows * t.shape[2] > 1 << 16)
    for (int64_t r = 0; r < rows; r++) {
        const int64_t first = r / t.shape[1] * t.stride[0] + r % t.shape[1] * t.stride[1];
        for (int64_t i = 0; i < t.shape[2]; i++) {
            const uint64_t position = seed + (uint64_t)(r * t.shape[2] + i);
            const double value = low == high ? low : low + (high - low) * at(position);
            ref_set(&t, first + i * t.stride[2], step != 0 ? rint(value / step) * step : value);
        }
    }
}

void draw_between(check *c, moe_tensor host, double low, double high, double step)
{
    draw_from(c, unit_at, host, low, high, step);
}

void draw_around_zero(check *c, moe_tensor host, double amplitude, double step)
{
    draw_from(c, c->dense ? normal_at : unit_at, host, -amplitude, amplitude, step);
}

operand random_input(check *c, const char *name, moe_dtype dtype, extent shape, layout order,
                     double amplitude)
{
    const operand made = input(c, name, dtype, shape, order);
    draw_around_zero(c, made.host, amplitude, 0);
    return made;
}

void fill_with(moe_tensor host, double value)
{
    const moe_tensor t = ref_as_3d(host);
    for (int64_t r = 0; r < t.shape[0] * t.shape[1]; r++) {
        const int64_t first = r / t.shape[1] * t.stride[0] + r % t.shape[1] * t.stride[1];
        for (int64_t i = 0; i < t.shape[2]; i++)
            ref_set(&t, first + i * t.stride[2], value);
    }
}

void fill_rows_from(moe_tensor host, int64_t first, double value)
{
    fill_with(ref_slice(host, 0, first, host.shape[0] - first, 1), value);
}

static double absent_id(check *c, moe_dtype dtype, int64_t experts)
{
    const double kinds[] = {-1, (double)experts, INT32_MIN, INT32_MAX, 0x1p32 + 1};
    return kinds[draw_below(c, dtype == MOE_I64 ? 5 : 4)];
}

/* The id of the slot at `position` of a shuffled order. It needs at least five experts. */
static double ragged_id(check *c, int64_t position, int64_t experts)
{
    if (position < 257)
        return position < 1 ? 1 : position < 128 ? 2 : 3;
    return position < 264 ? -1 : (double)(4 + draw_below(c, experts > 5 ? experts - 5 : 1));
}

void draw_ids(check *c, moe_tensor host, int64_t experts, id_pattern pattern)
{
    const int64_t k = host.shape[1];
    const ref_matrix ids = ref_zeros(host.shape[0], k);
    const int64_t *position = pattern == RAGGED ? draw_permutation(c, ids.rows * k) : NULL;
    int64_t *pool = draw_permutation(c, experts);
    for (int64_t s = 0; s < ids.rows * k; s++) {
        if (position) {
            ids.value[s] = ragged_id(c, position[s], experts);
        } else if (pattern == ABSENT || (pattern == WILD && s > 0 && draw_below(c, 4) == 0)) {
            ids.value[s] = absent_id(c, host.dtype, experts);
        } else if (pattern == UNIFORM) {
            shuffle(c, pool + s % k, experts - s % k, 1);
            ids.value[s] = (double)pool[s % k];
        } else if (pattern == SKEWED) {
            ids.value[s] = (double)pool[(int64_t)(pow(draw_unit(c), 6) * (double)experts)];
        } else {
            ids.value[s] = pattern == HOT && s % k == 0 ? 1 : (double)draw_below(c, experts);
        }
    }
    ref_store(host, ids);
}

operand expert_map_new(check *c, int64_t experts)
{
    const operand map = input(c, "expert_map", MOE_I32, dims1(2 * experts), DENSE);
    const int64_t *order = draw_permutation(c, 2 * experts);
    for (int64_t id = 0; id < 2 * experts; id++)
        ref_set(&map.host, id, order[id] < experts ? (double)order[id] : -1);
    return map;
}
