/* The order in which tiles are visited.
 *
 * Blocks work in clusters of two, and a *turn* is one tile for each. Usually the two tiles lie one
 * above the other and share their columns, which are then loaded once for both. Where an expert has
 * an odd number of tile rows, the last one's tiles are paired side by side instead. Turns run down
 * bands of about eight pairs before moving across, so the blocks at work share both operands in L2,
 * and the clusters claim them in that order. */
#ifndef MOE_CUDA_COMMON_SCHEDULE_H
#define MOE_CUDA_COMMON_SCHEDULE_H

#include "backends/gpu/support/row_map.h"

namespace moe::pairs
{

constexpr int cluster_size = 2;
constexpr int tile_height = 128;
constexpr int tile_width = 256;

/* Keeps columns, turns and their small multiples in an int. */
constexpr int64_t longest = 1 << 28;

/* One block's part of a turn. In a turn that is not shared, `across` may be past the last tile. */
struct Turn {
    int down;
    int across;
    bool shared;
};

template <typename I>
__host__ __device__ constexpr I count_turns(I tiles_down, I tiles_across)
{
    return tiles_down / 2 * tiles_across + tiles_down % 2 * ((tiles_across + 1) / 2);
}

__device__ inline Turn find_turn(unsigned turn, unsigned tiles_down, unsigned tiles_across)
{
    constexpr unsigned band_pairs = 8;
    const unsigned rank = blockIdx.x % cluster_size;
    const unsigned last_band = greater((tiles_down / 2 + band_pairs / 2) / band_pairs, 1u) - 1;
    const unsigned band = lesser(turn / (band_pairs * tiles_across), last_band);
    const unsigned pairs = band < last_band ? band_pairs : tiles_down / 2 - band * band_pairs;
    turn -= band * band_pairs * tiles_across;

    /* Two columns of pairs, then the odd tiles under both. */
    const unsigned stretch = 2 * pairs + (band == last_band && tiles_down % 2);
    const unsigned across = turn / stretch * 2;
    turn %= stretch;
    if (turn >= pairs * lesser(2u, tiles_across - across))
        return {int(tiles_down - 1), int(across + rank), false};
    const bool second = turn >= pairs;
    return {int(2 * (band * band_pairs + turn - second * pairs) + rank), int(across + second),
            true};
}

/* Finds the expert of each of a rising series of turns. A warp looks at 32 experts at a time. */
struct ExpertWalk {
    int first = -32; /* lane 0's expert */
    Span rows = {};  /* of this lane's expert */
    int end = 0;     /* the turn after this lane's expert's last */

    /* False after the last expert. Otherwise `turn` comes out counted from the expert's first. */
    __device__ bool find(const RowMap &map, int tiles_across, int *turn, int *expert, Span *span)
    {
        const int lane = threadIdx.x % 32;
        for (int before; *turn >= (before = port::shuffle(end, 31));) {
            first += 32;
            if (first >= map.experts)
                return false;
            rows = first + lane < map.experts ? map.rows_of(first + lane) : Span{};
            end = count_turns(ceil_div(rows.size(), tile_height), tiles_across);
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2) {
                const int earlier = __shfl_up_sync(~0u, end, distance);
                end += lane >= distance ? earlier : 0;
            }
            end += before;
        }
        const int owner = __popc(port::ballot(end <= *turn));
        *expert = first + owner;
        *span = {port::shuffle(rows.begin, owner), port::shuffle(rows.end, owner)};
        *turn -= port::shuffle(end, owner) -
                 count_turns(ceil_div(span->size(), tile_height), tiles_across);
        return true;
    }
};

} // namespace moe::pairs
#endif
