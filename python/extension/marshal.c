#include "python/extension/marshal.h"

#include <string.h>

static PyObject *fields_name;

bool marshal_prepare(void)
{
    fields_name = PyUnicode_InternFromString("_fields");
    return fields_name != NULL;
}

void *marshal_new(arena *store, const layout *form)
{
    const size_t words = form->size / sizeof *store->words;
    if (words > sizeof store->words / sizeof *store->words - store->used)
        return PyErr_NoMemory();
    uint64_t *target = memset(store->words + store->used, 0, form->size);
    store->used += words;
    *target = form->size;
    return target;
}

const field *marshal_find(const layout *form, const char *name)
{
    for (const field *f = form->fields; f->name; f++) {
        size_t i = 0;
        while (f->name[i] && f->name[i] == name[i])
            i++;
        if (!f->name[i] && (!name[i] || name[i] == '.'))
            return f;
    }
    return NULL;
}

/* A tensor would convert, but would get no gradient, and options that hold one cannot be cached. */
static bool is_number(PyObject *value, const path *name)
{
    return PyLong_CheckExact(value) || PyFloat_CheckExact(value) || !is_tensor(value) ||
           refuse(PyExc_TypeError, name, "expected a number, got a tensor");
}

static bool read_integer(PyObject *value, const path *name, int64_t most, int64_t *number)
{
    if (!is_number(value, name))
        return false;
    *number = PyLong_AsLongLong(value);
    if ((*number != -1 || !PyErr_Occurred()) && *number <= most && *number >= -most)
        return true;
    PyErr_Clear();
    return PyLong_Check(value) ? refuse(PyExc_ValueError, name, "%R is out of range", value)
                               : refuse(PyExc_TypeError, name, "expected an int, got %R", value);
}

static bool read_real(PyObject *value, const path *name, bool may_be_zero, double *number)
{
    if (!is_number(value, name))
        return false;
    *number = PyFloat_AsDouble(value);
    if (*number == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        return refuse(PyExc_TypeError, name, "expected a number, got %R", value);
    }
    return may_be_zero || *number != 0 || refuse(PyExc_ValueError, name, "may not be zero");
}

static bool read_choice(PyObject *value, const path *name, const char *const *choices,
                        int32_t *choice)
{
    for (*choice = 0; PyUnicode_Check(value) && choices[*choice]; ++*choice)
        if (PyUnicode_CompareWithASCIIString(value, choices[*choice]) == 0)
            return true;
    char text[256];
    size_t used = 0;
    for (int i = 0; choices[i] && used < sizeof text; i++)
        used += (size_t)snprintf(text + used, sizeof text - used, "%s'%s'", i ? " or " : "",
                                 choices[i]);
    return refuse(PyExc_ValueError, name, "expected %s, got %R", text, value);
}

static bool set_value(arena *store, const field *f, void *at, const path *name, PyObject *value)
{
    int64_t number = 0;
    switch (f->kind) {
    case FIELD_TENSOR:
        return tensor_read(value, store->device, name, 0, at);
    case FIELD_BYTES:
        return tensor_read(value, store->device, name, MOE_U8, at);
    case FIELD_SCALES:
        return tensor_read(value, store->device, name, MOE_E8M0, at);
    case FIELD_BUFFER:
        return buffer_read(value, at);
    case FIELD_CAPSULE:
        *(void **)at = PyCapsule_GetPointer(value, NULL);
        return *(void **)at != NULL;
    case FIELD_INT32:
        if (!read_integer(value, name, INT32_MAX, &number))
            return false;
        *(int32_t *)at = (int32_t)number;
        return true;
    case FIELD_INT64:
        return read_integer(value, name, INT64_MAX, at);
    case FIELD_ENUM:
        return read_choice(value, name, f->choices, at);
    case FIELD_REAL:
    case FIELD_NONZERO:
        return read_real(value, name, f->kind == FIELD_REAL, at);
    case FIELD_STRUCT:
        break;
    }
    return refuse(PyExc_TypeError, name, "expected a named tuple");
}

/* NOLINTBEGIN(misc-no-recursion): as deep as the structs nest */
static bool fill_from_tuple(arena *store, const layout *form, void *target, const path *outer,
                            PyObject *source);

static bool set_field(arena *store, const layout *form, void *target, const path *outer,
                      const char *key, PyObject *value)
{
    const field *f = marshal_find(form, key);
    if (!f)
        return refuse(PyExc_TypeError, &(path){outer, key}, "no such field");
    const path name = {outer, f->name};
    void *at = (char *)target + f->offset;
    if (f->kind != FIELD_STRUCT)
        return set_value(store, f, at, &name, value);

    void *inner = NULL;
    memcpy((void *)&inner, at, sizeof inner);
    inner = inner ? inner : marshal_new(store, f->target);
    memcpy(at, (void *)&inner, sizeof inner);
    const char *dot = strchr(key, '.');
    return inner && (dot ? set_field(store, f->target, inner, &name, dot + 1, value)
                         : fill_from_tuple(store, f->target, inner, &name, value));
}

static bool set_named(arena *store, const layout *form, void *target, const path *outer,
                      PyObject *key, PyObject *value)
{
    if (value == Py_None)
        return true;
    const char *text = key && value ? PyUnicode_AsUTF8AndSize(key, NULL) : NULL;
    return text &&
           (strncmp(text, "py_", 3) == 0 || set_field(store, form, target, outer, text, value));
}

static bool fill_from_tuple(arena *store, const layout *form, void *target, const path *outer,
                            PyObject *source)
{
    if (!PyTuple_Check(source))
        return refuse(PyExc_TypeError, outer, "expected a named tuple, got %R", source);
    PyObject *keys = PyObject_GetAttr((PyObject *)Py_TYPE(source), fields_name);
    bool ok = keys != NULL;
    for (Py_ssize_t i = 0, count = PyTuple_Size(source); ok && i < count; i++)
        ok = set_named(store, form, target, outer, PyTuple_GetItem(keys, i),
                       PyTuple_GetItem(source, i));
    Py_XDECREF(keys);
    return ok;
}
/* NOLINTEND(misc-no-recursion) */

bool marshal_fill(arena *store, const layout *form, void *target, PyObject *source)
{
    if (!PyDict_Check(source))
        return fill_from_tuple(store, form, target, NULL, source);
    PyObject *key = NULL;
    PyObject *value = NULL;
    bool ok = true;
    for (Py_ssize_t position = 0; ok && PyDict_Next(source, &position, &key, &value);)
        ok = set_named(store, form, target, NULL, key, value);
    return ok;
}
