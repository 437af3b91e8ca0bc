#include "python/extension/tensor.h"

static const char *const dtype_names[] = {
    [MOE_F32] = "float32",   [MOE_F64] = "float64",       [MOE_F16] = "float16",
    [MOE_BF16] = "bfloat16", [MOE_I32] = "int32",         [MOE_I64] = "int64",
    [MOE_U8] = "uint8",      [MOE_E4M3] = "float8_e4m3fn"};
enum { DTYPES = sizeof dtype_names / sizeof *dtype_names };

enum { SHAPE, DTYPE, DEVICE, STRIDE, DATA_PTR, NBYTES, IS_NEG, DISPATCH, STORAGE, OFFSET };
static const char *const attribute_names[] = {
    "shape",           "dtype",         "device", "stride",
    "data_ptr",        "nbytes",        "is_neg", "__torch_dispatch__",
    "untyped_storage", "storage_offset"};
enum { ATTRIBUTES = sizeof attribute_names / sizeof *attribute_names };

/* These live as long as the process, as PyTorch does. */
static PyObject *dtypes[DTYPES];
static PyObject *attributes[ATTRIBUTES];
static PyObject *tensor_type;
static PyObject *plain_dispatch;

bool refuse(PyObject *type, const path *name, const char *format, ...)
{
    va_list list;
    va_start(list, format);
    PyObject *text = PyUnicode_FromFormatV(format, list);
    va_end(list);
    for (const path *part = name; text && part; part = part->outer) {
        PyObject *rest = text;
        text = PyUnicode_FromFormat("%s%s%U", part->name, part == name ? ": " : ".", rest);
        Py_DECREF(rest);
    }
    if (text)
        PyErr_SetObject(type, text);
    Py_XDECREF(text);
    return false;
}

bool tensor_prepare(void)
{
    PyObject *torch = PyImport_ImportModule("torch");
    bool ok = torch != NULL;
    for (int i = 0; ok && i < ATTRIBUTES; i++)
        ok = (attributes[i] = PyUnicode_InternFromString(attribute_names[i])) != NULL;
    for (int i = 1; ok && i < DTYPES; i++)
        ok = !dtype_names[i] || (dtypes[i] = PyObject_GetAttrString(torch, dtype_names[i])) != NULL;
    tensor_type = ok ? PyObject_GetAttrString(torch, "Tensor") : NULL;
    plain_dispatch = tensor_type ? PyObject_GetAttr(tensor_type, attributes[DISPATCH]) : NULL;
    Py_XDECREF(torch);
    return plain_dispatch != NULL;
}

static PyObject *get(PyObject *object, int attribute)
{
    return PyObject_GetAttr(object, attributes[attribute]);
}

static PyObject *ask(PyObject *object, int method)
{
    return PyObject_CallMethodObjArgs(object, attributes[method], NULL);
}

/* The functions called `take_` release the reference that they are given, which may be null. */
static bool take_lengths(PyObject *tuple, const path *name, int32_t *rank, int64_t *lengths)
{
    const Py_ssize_t count = tuple ? PyTuple_Size(tuple) : -1;
    if (count > MOE_MAX_RANK)
        refuse(PyExc_ValueError, name, "too many dimensions in %S", tuple);
    for (Py_ssize_t i = 0; i < count && i < MOE_MAX_RANK; i++)
        lengths[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
    *rank = (int32_t)count;
    Py_XDECREF(tuple);
    return !PyErr_Occurred();
}

moe_dtype dtype_find(PyObject *given)
{
    moe_dtype dtype = DTYPES - 1;
    while (dtype > 0 && (!given || dtypes[dtype] != given))
        dtype--;
    return dtype;
}

static bool take_dtype(PyObject *given, const path *name, moe_dtype bytes_are, moe_dtype *dtype)
{
    *dtype = dtype_find(given);
    if (*dtype == MOE_U8)
        *dtype = bytes_are;
    if (given && !*dtype)
        refuse(PyExc_ValueError, name, "libmoe does not take %S", given);
    Py_XDECREF(given);
    return *dtype != 0;
}

static bool take_address(PyObject *number, void **memory)
{
    *memory = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return *memory || !PyErr_Occurred();
}

static bool take_device(PyObject *given, PyObject *device, const path *name)
{
    const int same = given ? PyObject_RichCompareBool(given, device, Py_EQ) : -1;
    if (same == 0)
        refuse(PyExc_ValueError, name, "expected a tensor on %S, got one on %S", device, given);
    Py_XDECREF(given);
    return same > 0;
}

static bool take_sign(PyObject *is_neg, const path *name)
{
    const bool is_as_stored = is_neg == Py_False;
    if (is_neg && !is_as_stored)
        refuse(PyExc_ValueError, name, "a lazily negated view; pass its resolve_neg()");
    Py_XDECREF(is_neg);
    return is_as_stored;
}

bool is_tensor(PyObject *object)
{
    return PyType_IsSubtype(Py_TYPE(object), (PyTypeObject *)tensor_type);
}

/* A subclass that intercepts operators, such as DTensor, need not hold its own elements. */
static bool check_type(PyObject *object, const path *name)
{
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type == tensor_type)
        return true;
    if (!is_tensor(object))
        return refuse(PyExc_TypeError, name, "expected a tensor, got %S", type);
    PyObject *dispatch = get(type, DISPATCH);
    const bool is_plain = dispatch == plain_dispatch;
    if (dispatch && !is_plain)
        refuse(PyExc_TypeError, name, "expected a tensor that holds its elements, got %S", type);
    Py_XDECREF(dispatch);
    return is_plain;
}

static bool take_count(PyObject *number, int64_t *count)
{
    *count = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return *count >= 0;
}

/* A view keeps its shape and its offset when its storage is resized. */
static bool check_storage(PyObject *object, const path *name, const moe_tensor *tensor)
{
    int64_t span = 1;
    for (int i = 0; i < tensor->rank; i++) {
        if (tensor->shape[i] == 0)
            return true;
        span += (tensor->shape[i] - 1) * tensor->stride[i];
    }
    int64_t bytes = 0;
    int64_t offset = 0;
    const int64_t each = (moe_dtype_bits(tensor->dtype) + 7) / 8;
    PyObject *storage = ask(object, STORAGE);
    const bool is_known = storage && take_count(ask(storage, NBYTES), &bytes) &&
                          take_count(ask(object, OFFSET), &offset);
    Py_XDECREF(storage);
    return is_known && ((offset + span) * each <= bytes ||
                        refuse(PyExc_ValueError, name,
                               "its storage has been freed or shrunk, as FSDP does between uses"));
}

static bool read_memory(PyObject *object, PyObject *device, const path *name, moe_tensor *tensor)
{
    return take_device(get(object, DEVICE), device, name) && take_sign(ask(object, IS_NEG), name) &&
           take_lengths(ask(object, STRIDE), name, &tensor->rank, tensor->stride) &&
           check_storage(object, name, tensor) &&
           take_address(ask(object, DATA_PTR), &tensor->memory);
}

bool tensor_read(PyObject *object, PyObject *device, const path *name, moe_dtype bytes_are,
                 moe_tensor *tensor)
{
    if ((device && !check_type(object, name)) ||
        !take_dtype(get(object, DTYPE), name, bytes_are, &tensor->dtype) ||
        !take_lengths(get(object, SHAPE), name, &tensor->rank, tensor->shape) ||
        (device && !read_memory(object, device, name, tensor)))
        return false;
    const int last = tensor->rank - 1;
    for (int i = last; !device && i >= 0; i--)
        tensor->stride[i] = i == last ? 1 : tensor->stride[i + 1] * tensor->shape[i + 1];
    return true;
}

bool buffer_read(PyObject *object, moe_buffer *buffer)
{
    return take_count(get(object, NBYTES), &buffer->bytes) &&
           take_address(ask(object, DATA_PTR), &buffer->memory);
}
