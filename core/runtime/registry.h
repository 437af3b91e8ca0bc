/* Finds drivers by name. */
#ifndef MOE_CORE_RUNTIME_REGISTRY_H
#define MOE_CORE_RUNTIME_REGISTRY_H

#include <moe/driver.h>

#include <stdbool.h>

#define MOE_NAME_BYTES sizeof(((moe_backend_info *)0)->name)

extern const moe_driver moe_driver_cpu_v1;

/* The project's own backends, in the order in which "the best device" is sought; NULL ends it. */
extern const char *const moe_own_backends[];

/* Copies the named driver's vtable, loading its module if need be; else says why it cannot. */
bool moe_driver_find(const char *name, moe_driver *driver, moe_message *why);

#endif
