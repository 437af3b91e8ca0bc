/* The tile loop of both GEMMs.
 *
 * 256 items stand 16 by 16 over a square tile of TILE, 64 or 128, and each sums one or four squares
 * of 4 by 4, which lie 64 apart. Both operands pass through local memory widened, as [depth][line]
 * and 16 deep, while the next step's quads are on their way to registers. Every sum runs in order
 * of depth, whatever the tile's size. In a narrow program 64 items stand 8 by 8 over a tile of 32,
 * and a step is 8 deep. */
#ifndef MOE_OPENCL_TILE_H
#define MOE_OPENCL_TILE_H

#include "backends/opencl/kernels/quad.h"

#define SIDE (NARROW ? 8 : 16) /* items */
#define SPAN (4 * SIDE)        /* lines */
#define PARTS (TILE / SPAN)
#define OWN (4 * PARTS)
#define STEP SIDE
#define LONG_RUN 4096 /* terms: see moe_carry */

typedef struct panel {
    real4 quads[STEP][TILE / 4 + 1];
} panel;

/* The quad that an item fetches from each SPAN lines of a step. It runs along the depth or across
 * the lines, whichever way the operand's elements are neighbours. */
FUNCTION int quad_line(bool along_depth)
{
    return along_depth ? item_index() / (STEP / 4) : item_index() % SIDE * 4;
}

FUNCTION int quad_depth(bool along_depth)
{
    return along_depth ? item_index() % (STEP / 4) * 4 : item_index() / SIDE;
}

/* The line and the column in the tile of an item's sum [i][j]. */
FUNCTION int sum_line(int i)
{
    return i / 4 * SPAN + item_index() / SIDE * 4 + i % 4;
}

FUNCTION int sum_column(int j)
{
    return j / 4 * SPAN + item_index() % SIDE * 4 + j % 4;
}

/* The program defines these. `fetch` gives PARTS quads of each operand for the step that starts at
 * depth `first`, with zeros past the end of the depth. */
typedef struct operands operands;
FUNCTION void fetch(const operands *from, int first, quad *left, quad *right);

FUNCTION void put(local panel *to, bool along_depth, const quad *quads)
{
    const int depth = quad_depth(along_depth);
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        const int line = part * SPAN + quad_line(along_depth);
        const real4 wide = widen(quads[part]);
        if (along_depth) {
            ((local real *)to->quads[depth])[line] = wide.x;
            ((local real *)to->quads[depth + 1])[line] = wide.y;
            ((local real *)to->quads[depth + 2])[line] = wide.z;
            ((local real *)to->quads[depth + 3])[line] = wide.w;
        } else {
            to->quads[depth][line / 4] = wide;
        }
    }
}

FUNCTION void add_step(local const panel *panels, real4 sums[OWN][PARTS])
{
#pragma unroll
    for (int d = 0; d < STEP; d++) {
#pragma unroll
        for (int p = 0; p < PARTS; p++) {
            const real4 down = panels[0].quads[d][p * SIDE + item_index() / SIDE];
#pragma unroll
            for (int q = 0; q < PARTS; q++) {
                const real4 across = panels[1].quads[d][q * SIDE + item_index() % SIDE];
                sums[4 * p][q] += down.x * across;
                sums[4 * p + 1][q] += down.y * across;
                sums[4 * p + 2][q] += down.z * across;
                sums[4 * p + 3][q] += down.w * across;
            }
        }
    }
}

FUNCTION real carry(volatile real *total, real run)
{
    real held = *total;
    const real lost = moe_carry(&held, run);
    *total = held;
    return lost;
}

/* `total` is [OWN][OWN]. It is volatile so that it takes no registers from the loop. The sums are
 * made in runs of `run` terms. */
FUNCTION void multiply(local panel *panels, const operands *from, bool left_along, bool right_along,
                       int depth, int run, volatile real *total)
{
    real4 sums[OWN][PARTS];
    quad left[PARTS], right[PARTS];
#pragma unroll
    for (int i = 0; i < OWN * PARTS; i++)
        sums[i / PARTS][i % PARTS] = 0;
    for (int i = 0; i < OWN * OWN; i++)
        total[i] = 0;
    fetch(from, 0, left, right);
    for (int step = 0, steps = (int)(((long)depth + STEP - 1) / STEP); step < steps; step++) {
        put(panels, left_along, left);
        put(panels + 1, right_along, right);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (step + 1 < steps)
            fetch(from, (step + 1) * STEP, left, right);
        add_step(panels, sums);
        if (step + 1 == steps || (step + 1) % (run / STEP) == 0) {
#pragma unroll
            for (int i = 0; i < OWN * PARTS; i++) {
                const real4 sum = sums[i / PARTS][i % PARTS];
                sums[i / PARTS][i % PARTS] =
                    (real4)(carry(total + 4 * i, sum.x), carry(total + 4 * i + 1, sum.y),
                            carry(total + 4 * i + 2, sum.z), carry(total + 4 * i + 3, sum.w));
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}

#endif
