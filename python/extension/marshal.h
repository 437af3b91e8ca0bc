/* Fills the C API's structs from Python objects that use the same field names. */
#ifndef MOE_PYTHON_MARSHAL_H
#define MOE_PYTHON_MARSHAL_H

#include "python/extension/tensor.h"

#include "python/extension/layouts.h"

/* Holds the structs of one call. */
typedef struct arena {
    PyObject *device; /* where every tensor must lie; null if only shapes are wanted */
    size_t used;
    uint64_t words[4096];
} arena;

bool marshal_prepare(void);

/* A zeroed struct with its size set. */
void *marshal_new(arena *store, const layout *form);

/* Sets fields from a named tuple, or from a dict whose keys may be dotted paths. None leaves a
 * field as it is. A field whose name starts with py_ is Python's own, and is passed over. */
bool marshal_fill(arena *store, const layout *form, void *target, PyObject *source);

/* The field with the name that `name` starts with, up to a dot; or null. */
const field *marshal_find(const layout *form, const char *name);

#endif
