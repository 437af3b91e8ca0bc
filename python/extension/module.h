/* What the module's sets of functions share. */
#ifndef MOE_PYTHON_MODULE_H
#define MOE_PYTHON_MODULE_H

#include "python/extension/tensor.h"

/* Raises the library's error, unless an exception is set already. Returns null. */
PyObject *raise_status(moe_status status);

moe_device *device_read(PyObject *handle);

extern PyMethodDef parallel_methods[];
extern PyMethodDef route_methods[];
extern PyMethodDef pool_methods[];

#endif
