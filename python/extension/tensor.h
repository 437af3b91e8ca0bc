/* PyTorch's tensors, read through their Python attributes so that nothing links PyTorch. */
#ifndef MOE_PYTHON_TENSOR_H
#define MOE_PYTHON_TENSOR_H

#include <Python.h>
#include <moe/moe.h>
#include <stdbool.h>

/* An operand's name, from its last part outwards. */
typedef struct path {
    const struct path *outer;
    const char *name;
} path;

/* Raises `type` with the operand's full name and a text in PyUnicode_FromFormat's notation. Like
 * that of each reader here, the result is false when an exception is set. */
bool refuse(PyObject *type, const path *name, const char *format, ...);

/* Imports PyTorch and looks up what the others need. */
bool tensor_prepare(void);

bool is_tensor(PyObject *object);

/* 0 for one that the library does not take. */
moe_dtype dtype_find(PyObject *given);

/* With no `device`, only `shape` and `dtype` are read, and the strides are dense. `bytes_are` is
 * the type that a uint8 tensor holds, or 0 if it may not be one. */
bool tensor_read(PyObject *object, PyObject *device, const path *name, moe_dtype bytes_are,
                 moe_tensor *tensor);

/* From a dense tensor of bytes that the package allocated itself. */
bool buffer_read(PyObject *object, moe_buffer *buffer);

#endif
