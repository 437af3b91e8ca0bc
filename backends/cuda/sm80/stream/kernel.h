/* The row GEMM for few rows an expert, where reading the weights takes all of the time. The weights
 * are mma.sync's wide operand, and 8 to 32 rows its narrow one. backends/gpu/stream/params.h has
 * the words used here.
 *
 * A block loads one step while it multiplies another, from its first item to its last, so a short
 * sum streams as a long one does. */
#ifndef MOE_CUDA_SM80_STREAM_KERNEL_H
#define MOE_CUDA_SM80_STREAM_KERNEL_H

#include "backends/cuda/sm80/stream/lines.h"

namespace moe::sm80::stream
{

/* A Product, from packs/ or groups/, is a warp's work on one item. It names its Loader, which sends
 * for a warp's rounds one after the other, and the Layout of a stage.
 *
 * A warp refills its own part of a stage as soon as it is done with it, but the inputs wait for the
 * whole block. So each step makes two groups of copies. */
template <typename Isa, typename Product, typename P>
__global__ void __launch_bounds__(threads, 2) stream_kernel(const P p)
{
    using Layout = typename Product::L;
    __shared__ Share share;
    if (!p.starts_early)
        port::enter_kernel();
    Item item(p, share, share.find(p));
    const typename Product::Place place;
    char *const ring = port::shared_memory();
    typename Product::Loader weights = {p, place};
    weights.begin(share, item);
    weights.load(ring);
    if (p.starts_early)
        port::enter_kernel();
    share.list_rows(p);
    if (item.strips > 0)
        load_inputs<Isa, Layout>(p, share, item, 0, ring);
    Isa::commit();
    weights.settle(ring);

#pragma unroll 1
    for (int now = 0; item.strips > 0;) {
        Product product(weights, share, item);
        const int steps = ((p.rounds - 1) >> item.deep_log2) + 1;
        const bool has_strip = item.strip_of(place.warp) < item.strips;
        int bytes_left =
            has_strip ? p.line_bytes - item.round_of(place.warp) * Layout::round_bytes : 0;
#pragma unroll 1
        for (int step = 1; step <= steps;
             step++, bytes_left -= Layout::round_bytes << item.deep_log2) {
            char *const other = ring + (p.stage_bytes - now);
            Item coming = item;
            if (step == steps) {
                keep(coming.strips); /* or the next item would hold registers throughout */
                keep(coming.tile);
                coming = coming.next(p, share);
                weights.begin(share, coming);
            }
            weights.load(other);
            Isa::commit();
            Isa::template wait<1>();
            __syncthreads();
            if (coming.strips > 0)
                load_inputs<Isa, Layout>(p, share, coming, step == steps ? 0 : step, other);
            Isa::commit();
            if (bytes_left > 0)
                product.multiply(ring + now, bytes_left);
            weights.settle(other);
            now = p.stage_bytes - now;
        }
        product.finish(ring + (p.stage_bytes - now), share.lists[item.tile]);
        item = item.next(p, share);
    }
}

} // namespace moe::sm80::stream
#endif
