/* Finds drivers by name. */
#ifndef MOE_CORE_RUNTIME_REGISTRY_H
#define MOE_CORE_RUNTIME_REGISTRY_H

#include <moe/driver.h>

#include <stdbool.h>

#define MOE_NAME_BYTES sizeof(((moe_backend_info *)0)->name)

extern const moe_driver moe_driver_cpu_v1;

/* The backends in the order in which the best GPU is sought, and then NULL: our drivers for a
 * vendor's own runtime, other projects' drivers, and last OpenCL, which may reach the same cards.
 */
const char *moe_backend_ranked(int32_t rank);

/* Copies the named driver's vtable, loading its module if need be; else says why it cannot. */
bool moe_driver_find(const char *name, moe_driver *driver, moe_message *why);

#endif
