/* libmoe: Mixture-of-Experts kernels, forward and backward.
 *
 * Shapes use T tokens, E experts, k choices a token, model width H and expert width I. A *slot* is
 * a token's j-th choice, s = t*k + j. A *row* is a position in the order sorted by expert. The
 * maths is in docs/semantics.md.
 *
 * Rules for every call:
 *  - A struct with a `size` field only ever grows at its end. Set `size` to its sizeof and leave
 *    what you do not need zero: zero is always the default, or "absent".
 *  - The caller owns all memory, and nothing is remembered between calls.
 *  - A compute call enqueues kernels on the context's stream and returns. It never allocates device
 *    memory, waits, or reads device data on the host. On the CPU it returns when it is done.
 *  - Everything is checked before the first launch, so a refused call has written nothing.
 *  - An output may not overlap any other operand.
 *  - Any thread may call at any time, with its own workspace. */
#ifndef MOE_MOE_H
#define MOE_MOE_H

#define MOE_VERSION_MAJOR 0
#define MOE_VERSION_MINOR 1
#define MOE_VERSION_PATCH 0

#include "device.h"
#include "experts.h"
#include "formats.h"
#include "routing.h"
#include "tensor.h"

#endif
