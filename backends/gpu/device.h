/* What the host knows of an open device. Every port.h includes this first. */
#ifndef MOE_GPU_DEVICE_H
#define MOE_GPU_DEVICE_H

#include <moe/driver.h>

namespace moe
{

/* A port numbers its own tiers upwards from this one, better ones higher. */
constexpr int tier_portable = 0;

/* The shared memory that a block may have on every device. */
constexpr int portable_shared_bytes = 48 * 1024;

struct Device {
    int index;
    int multiprocessors;
    int warp;         /* host code reads this, never port::warp */
    int shared_limit; /* the most shared memory that one block may have, in bytes */
    int architecture; /* the port's own number: 90 for sm_90 */
    unsigned tiers;   /* bit t is set if tier t may be used */
    int64_t memory_bytes;
    char name[128];
};

/* The shape of a launch. */
struct Grid {
    int64_t blocks;
    int threads;
    int shared_bytes = 0; /* for port::shared_memory() */
    int blocks_y = 1;     /* at most 65535 */
    int cluster = 1;      /* blocks in a cluster, where there are clusters */
};

} // namespace moe
#endif
