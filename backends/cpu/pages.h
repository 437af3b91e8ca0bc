/* The CPU driver's memory, for its users' tensors and its own buffers. */
#ifndef MOE_CPU_PAGES_H
#define MOE_CPU_PAGES_H

#include <stdint.h>

/* Memory for `free`, or null. Large blocks get huge pages, which fault in faster and spread evenly
 * over the cache's sets. */
void *moe_cpu_allocate_pages(int64_t bytes);

#endif
