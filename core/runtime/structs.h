/* Structs that start with their own size, as written by programs older or newer than the library.
 */
#ifndef MOE_CORE_RUNTIME_STRUCTS_H
#define MOE_CORE_RUNTIME_STRUCTS_H

#include <moe/moe.h>

/* Copies `given` into `own`. What it lacks becomes zero, and a tail that this version does not know
 * must be zero. A null `given` leaves `own` all zeros, its size included. */
moe_status moe_struct_read(const char *name, void *own, size_t own_size, const void *given);

/* Copies into `given` as much of `own` as it has room for, keeping its size. */
moe_status moe_struct_write(const char *name, void *given, const void *own, size_t own_size);

#endif
