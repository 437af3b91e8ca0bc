/* The CPU driver's memory, for its users' tensors and its own buffers. */
#ifndef MOE_CPU_PAGES_H
#define MOE_CPU_PAGES_H

#include <stdint.h>

/* Null if there is no memory. On Linux large blocks get huge pages, which fault in faster and
 * spread evenly over the cache's sets. */
void *moe_cpu_allocate_pages(int64_t bytes);

/* On Windows `free` cannot take these. Null is ignored. */
void moe_cpu_free_pages(void *memory);

#endif
