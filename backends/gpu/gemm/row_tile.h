/* What every tiled row GEMM shares: its parameters, and how a block finds its rows and columns.
 *
 * A tile's columns are two halves. Usually the second follows the first. When the GEMM is "paired"
 * (two weights joined along N, or a fused gate whose halves are N/2 apart) it lies N/2 further on,
 * so that a tile never straddles two weights and holds each gate with its up. */
#ifndef MOE_GPU_GEMM_ROW_TILE_H
#define MOE_GPU_GEMM_ROW_TILE_H

#include "backends/gpu/gemm/gemm_table.h"
#include "backends/gpu/support/warp.h"

namespace moe
{

/* Part of one expert's weight: `count` columns of the output, from `data` on. */
template <typename T>
struct WeightLines {
    const T *data;
    int64_t line_stride, depth_stride;
    int count;
};

template <typename T>
struct Weight {
    const T *data;
    int64_t stride[3];

    Weight() = default;
    Weight(const moe_tensor &tensor)
        : data(data_of<T>(tensor)), stride{tensor.stride[0], tensor.stride[1], tensor.stride[2]}
    {
    }
};

/* Whether K is the dimension of a weight along which its elements are neighbours. */
inline bool runs_along_depth(const moe_tensor &weight)
{
    return weight.stride[1] != 1 || (weight.stride[2] == 1 && weight.shape[2] > 1);
}

/* Whether a second weight, if there is one, steps through K as the first does. */
inline bool joined_alike(const moe_row_gemm_desc &desc)
{
    return !present(desc.weight2) ||
           (desc.weight2.stride[2] == desc.weight.stride[2] &&
            runs_along_depth(desc.weight2) == runs_along_depth(desc.weight));
}

inline bool is_paired(const moe_row_gemm_desc &desc)
{
    return (desc.head.extras & MOE_EXTRA_JOIN_OUT) ||
           ((desc.head.extras & MOE_EXTRA_ACTIVATION) && desc.act.gating == MOE_GATE_HALVES);
}

inline int column_tiles_of(const moe_row_gemm_desc &desc, int columns)
{
    return int(is_paired(desc) ? ceil_div(width_of(desc) / 2, columns / 2)
                               : ceil_div(width_of(desc), columns));
}

/* With more slots than this, a plan costs less than having every block search the ids. */
constexpr int most_ids = MOE_MAX_IDS / 2;

/* What this file and row_epilogue.h can do, whatever the kernel around them. */
inline bool tiles_accept(const moe_row_gemm_desc &desc)
{
    const auto both = [&](uint32_t extras) { return (desc.head.extras & extras) == extras; };
    return !(desc.head.extras & ~known_extras) && desc.weight.dtype == desc.in.dtype &&
           !both(MOE_EXTRA_JOIN_OUT | MOE_EXTRA_JOIN_IN) &&
           !both(MOE_EXTRA_IDS | MOE_EXTRA_GRADIENT) &&
           !(both(MOE_EXTRA_IDS) && desc.map.rows > most_ids) &&
           !both(MOE_EXTRA_JOIN_OUT | MOE_EXTRA_GRADIENT) &&
           !(both(MOE_EXTRA_JOIN_OUT | MOE_EXTRA_ACTIVATION) && desc.act.gating != MOE_GATE_HALVES);
}

inline bool every_vector(const moe_row_gemm_desc &desc, bool (*test)(const moe_tensor &))
{
    return test(desc.in) && test(desc.out) && test(desc.addend) && test(desc.z) &&
           test(desc.scaled_a);
}

/* Whether an adapter, if there is one, is in whole packs along the weight's dimension `inner`. */
inline bool adapter_in_packs(const moe_row_gemm_desc &desc, int inner)
{
    return vectors_in_packs(desc.low_in) && strides_in_packs(desc.low_weight, inner);
}

inline bool operands_start_on_packs(const moe_row_gemm_desc &desc)
{
    return starts_on_pack(desc.weight) && starts_on_pack(desc.weight2) &&
           starts_on_pack(desc.low_in) && starts_on_pack(desc.low_weight) &&
           every_vector(desc, starts_on_pack);
}

/* The scratch for the parts of d_scale. */
inline int64_t scale_parts_bytes(const moe_row_gemm_desc &desc, int columns)
{
    if (!(desc.head.extras & MOE_EXTRA_GRADIENT) || !present(desc.d_scale))
        return 0;
    return column_tiles_of(desc, columns) * desc.map.rows * size_of(real_of(desc.in.dtype));
}

/* Row tiles are visited in bands, each column tile in turn, so that L2 holds what is reused. */
constexpr int band_tiles = 8;

template <typename T, typename Act>
struct RowGemm {
    RowMap map;
    Integers ids;
    uint32_t extras;
    moe_place in_at, out_at;
    int width;    /* N */
    int depth;    /* K of one weight */
    int segments; /* weights joined along K */
    int row_tiles, column_tiles;
    bool paired, real_out;
    bool along_depth[2];
    Vectors<T> in, addend, z, scaled_a;
    Weight<T> weights[2]; /* the second is joined to the first, or is an adapter's */
    Floats biases[2], scale;
    const float *a_scale;
    void *out;
    int64_t out_stride;
    Real<T> *scale_parts;
    moe_gating gating;
    Act act;
    Vectors<T> low_in;
    int rank; /* of the adapter, or 0 */

    RowGemm(const moe_launch *launch, const moe_row_gemm_desc &desc, int rows, int columns)
        : map(desc.map), ids(desc.map.ids), extras(desc.head.extras), in_at(desc.in_at),
          out_at(desc.out_at), width(int(width_of(desc))), depth(int(desc.weight.shape[2])),
          segments(extras & MOE_EXTRA_JOIN_IN ? 2 : 1),
          row_tiles(int(extras & MOE_EXTRA_IDS ? desc.map.rows
                        : map.offsets          ? desc.map.rows / rows + map.experts
                                               : ceil_div(desc.map.rows, rows))),
          column_tiles(column_tiles_of(desc, columns)), paired(is_paired(desc)),
          real_out(desc.out.dtype != desc.in.dtype), along_depth{runs_along_depth(desc.weight),
                                                                 runs_along_depth(desc.weight2)},
          in(desc.in), addend(desc.addend), z(desc.z),
          scaled_a(desc.scaled_a), weights{desc.weight, extras & MOE_EXTRA_ADAPTER ? desc.low_weight
                                                                                   : desc.weight2},
          biases{desc.bias, desc.bias2}, scale(desc.scale), a_scale(data_of<float>(desc.a_scale)),
          out(data_of(desc.out)), out_stride(desc.out.stride[0]),
          scale_parts(scale_parts_bytes(desc, columns) ? scratch_of<Real<T>>(launch) : nullptr),
          gating(desc.act.gating), act(desc.act), low_in(desc.low_in),
          rank(int(desc.low_in.shape[1]))
    {
        if (!(extras & MOE_EXTRA_IDS))
            ids.data = nullptr;
    }
};

/* Runs a kernel, and the pass that a gradient epilogue needs after it. */
template <typename Params>
moe_status run_row_gemm(moe_launch *launch, const moe_row_gemm_desc &desc, void (*kernel)(Params),
                        const Params &params, int threads, int shared_bytes)
{
    const Grid grid = {int64_t(params.row_tiles) * params.column_tiles, threads, shared_bytes};
    const moe_status status = enqueue(launch, kernel, grid, params);
    if (status != MOE_OK || !params.scale_parts)
        return status;
    return add_scale_parts(launch, desc, params.scale_parts, params.column_tiles);
}

/* Each row of a tile, in shared memory. Entries past the tile's count are not set. */
template <typename R, int Rows>
struct RowList {
    int row[Rows];
    int in[Rows];  /* its place in the input */
    int out[Rows]; /* and in the output */
    R scale[Rows];
    int expert; /* read from here, the biases' addresses hold no registers between batches of rows
                 */
};

template <int Rows, int Columns>
struct RowTile {
    int expert;
    int count; /* of rows */
    int column_tile;

    /* Sets the column tile, and returns the row tile: by ids, that is a slot. It reads no memory.
     */
    template <typename P>
    __device__ int locate(const P &p)
    {
        const unsigned band_blocks = band_tiles * p.column_tiles;
        const unsigned first = blockIdx.x / band_blocks * band_tiles, at = blockIdx.x % band_blocks;
        const unsigned height = lesser<unsigned>(band_tiles, p.row_tiles - first);
        column_tile = int(at / height);
        return int(first + at % height);
    }

    /* Every thread of the block calls this. False if the block has no rows. */
    template <typename P, typename R>
    __device__ bool find(const P &p, RowList<R, Rows> *list)
    {
        const int row_tile = locate(p);
        int first_row = 0;
        count = p.ids.data ? list_by_ids(p, row_tile, list) : find_rows(p, row_tile, &first_row);
        if (count <= 0)
            return false;
        if (p.ids.data)
            __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            const int row = p.ids.data ? list->row[i] : first_row + i;
            const int slot = p.ids.data ? list->in[i] : p.map.slot_of(row);
            if (i == 0)
                list->expert = expert;
            list->row[i] = row;
            list->in[i] = p.map.place(p.in_at, row, slot);
            list->out[i] = p.map.place(p.out_at, row, slot);
            list->scale[i] = p.scale.load_slot(slot, R(1));
        }
        __syncthreads();
        return true;
    }

    /* The output column of the tile's column `c`, and in *left how many there are from it on. */
    template <typename P>
    __device__ int column(const P &p, int c, int *left) const
    {
        if (!p.paired) {
            *left = p.width - (column_tile * Columns + c);
            return column_tile * Columns + c;
        }
        const int within = column_tile * (Columns / 2) + c % (Columns / 2);
        *left = p.width / 2 - within;
        return c < Columns / 2 ? within : p.width / 2 + within;
    }

    /* The weight behind the tile's columns from `c` on, as far as the end of c's half. */
    template <typename T, typename Act>
    __device__ WeightLines<T> lines(const RowGemm<T, Act> &p, int segment, int c) const
    {
        int left;
        int line = column(p, c, &left);
        const bool joined = (p.extras & MOE_EXTRA_JOIN_OUT) && c >= Columns / 2;
        line -= joined ? p.width / 2 : 0;
        const Weight<T> weight = joined || segment ? p.weights[1] : p.weights[0];
        return {weight.data + expert * weight.stride[0] + line * weight.stride[1], weight.stride[1],
                weight.stride[2], left};
    }

    /* Where the weight behind column `c` starts, or the tile's first if there is no such column. */
    template <typename T, typename Act>
    __device__ const T *line_or_first(const RowGemm<T, Act> &p, int segment, int c) const
    {
        int left;
        column(p, c, &left);
        return lines(p, segment, left > 0 ? c : 0).data;
    }

  private:
    /* Expert e's tiles are numbered from offset(e) / Rows + e. That leaves gaps, but needs no
     * running sum: a warp finds the expert by trying a candidate in each lane. */
    template <typename P>
    __device__ int find_rows(const P &p, int row_tile, int *first_row)
    {
        expert = 0;
        for (int range = p.map.experts; range > 1;) {
            const int step = ceil_div(range, warp), distance = lane_index() * step;
            const int candidate = expert + distance;
            const LaneMask reached = port::ballot(
                distance < range && p.map.offset(candidate) / Rows + candidate <= row_tile);
            const int skipped = greater(count_lanes(reached) - 1, 0) * step;
            expert += skipped;
            range = lesser(step, range - skipped);
        }
        const Span rows = p.map.rows_of(expert);
        const int64_t skipped = int64_t(row_tile - (rows.begin / Rows + expert)) * Rows;
        if (skipped < 0 || skipped >= rows.size())
            return 0;
        *first_row = rows.begin + int(skipped);
        return lesser(Rows, rows.end - *first_row);
    }

    /* There is a row tile for each slot. An expert's first slot takes its first Rows slots, and so
     * on, and the other tiles are empty. Lists each row, with its slot in `in`. */
    template <typename P, typename R>
    __device__ int list_by_ids(const P &p, int own_slot, RowList<R, Rows> *list)
    {
        constexpr int rounds = most_ids / warp;
        const auto row_of = [&](int slot) {
            return p.map.slot_to_row ? p.map.slot_to_row[slot] : slot;
        };
        const int64_t own_id = p.ids.load(p.ids.at_slot(own_slot));
        const int own_row = row_of(own_slot);
        int64_t ids[rounds] = {};
        int rows[rounds] = {};
#pragma unroll
        for (int i = 0; i < rounds; i++) {
            if (i * warp >= p.map.rows)
                break;
            const int slot = i * warp + lane_index();
            ids[i] = rows[i] = -1;
            if (slot < p.map.rows) {
                ids[i] = p.ids.load(p.ids.at_slot(slot));
                rows[i] = row_of(slot);
            }
        }
        const Span valid = {0, p.map.rows};
        if (uint64_t(own_id) >= uint64_t(p.map.experts) || !valid.holds(own_row))
            return 0;
        expert = int(own_id);
        const auto is_ours = [&](int i) { return ids[i] == own_id && valid.holds(rows[i]); };

        int earlier = 0, found = 0;
#pragma unroll
        for (int i = 0; i < rounds; i++) {
            if (i * warp >= own_slot)
                break;
            earlier += count_lanes(port::ballot(is_ours(i) && i * warp + lane_index() < own_slot));
        }
        if (earlier % Rows != 0)
            return 0;
#pragma unroll
        for (int i = 0; i < rounds; i++) {
            if (i * warp >= p.map.rows)
                break;
            const int slot = i * warp + lane_index();
            const bool taken = is_ours(i) && slot >= own_slot;
            const LaneMask all = port::ballot(taken);
            const int position = found + count_lanes_below(all);
            if (taken && position < Rows && warp_in_block() == 0) {
                list->row[position] = rows[i];
                list->in[position] = slot;
            }
            found += count_lanes(all);
        }
        return lesser(found, Rows);
    }
};

} // namespace moe
#endif
