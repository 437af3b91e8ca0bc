#include "ranks.h"

#include <stdio.h>

moe_transport the_transport;

static int run_table(moe_device *device, const case_table *table)
{
    int failed = 0;
    for (size_t i = 0; i < table->count; i++) {
        const case_head *head = (const void *)((const char *)table->rows + i * table->row_bytes);
        for (moe_dtype dtype = MOE_F32; dtype <= MOE_BF16; dtype++) {
            check c = {.device = device, .dtype = dtype};
            if (!(head->types >> dtype & 1))
                continue;
            snprintf(c.name, sizeof c.name, "%s/%s/%s", table->operation, head->name,
                     suite_dtype_name(dtype));
            check_case(&c, table->run, head);
            failed += c.failed;
            if (the_transport.rank == 0 && !c.failed)
                printf("ok   %s: %.2f of the bound\n", c.name, c.worst);
        }
    }
    return failed;
}

int run_ranks(moe_device *device, const moe_transport *transport)
{
    the_transport = *transport;
    const int failed = run_table(device, &step_cases) + run_table(device, &refusal_cases);
    printf("rank %d of %d: %d failed\n", transport->rank, transport->ranks, failed);
    return failed;
}
