/* What the operating system says of the machine. */
#ifndef MOE_CPU_SYSTEM_H
#define MOE_CPU_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

int64_t moe_cpu_memory_bytes(void);

/* The processor's name. `name` is left as it is if the system has none. */
void moe_cpu_read_name(char *name, size_t size);

#endif
