/* The plan and its tables in host memory: the arrays that every driver must match bit for bit. */
#ifndef MOE_CORE_HOST_PLAN_H
#define MOE_CORE_HOST_PLAN_H

#include <moe/driver.h>

/* Does items `begin` to `end` of a job. */
typedef void moe_host_work(const void *job, int64_t begin, int64_t end);

/* Runs `work` over `items` items, `grain` at a time and in any order, on the launch's threads. */
typedef void moe_host_loop(const moe_launch *launch, int64_t items, int64_t grain,
                           moe_host_work *work, const void *job);

int64_t moe_host_plan_scratch(const moe_plan_desc *desc);
void moe_host_plan(const moe_launch *launch, moe_host_loop *loop, const moe_plan_desc *desc);
void moe_host_tiles(const moe_tiles_desc *desc);
void moe_host_blocks(const moe_blocks_desc *desc);

/* Some lines of the output of a moe_homes_desc. */
moe_host_work moe_host_homes;

#endif
