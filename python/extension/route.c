/* A short way to moe_route_forward. Routing a few tokens takes a GPU two microseconds, so here the
 * options are read once, the outputs come as addresses, and no workspace is measured. */
#include "python/extension/module.h"

#include "python/extension/marshal.h"

#include <string.h>

/* A bytes object holds this. Its tensors have only their types. */
typedef struct route_options {
    moe_routing routing;
    moe_tensor weights;
    moe_tensor ids;
} route_options;

static PyObject *route_options_new(PyObject *module, PyObject *const *given, Py_ssize_t count)
{
    (void)module;
    enum { ENTRY, FIELDS, ARGUMENTS };
    if (count != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "expected %d arguments", ARGUMENTS);
    const entry *function = PyCapsule_GetPointer(given[ENTRY], NULL);
    arena store = {.device = NULL};
    moe_route_args *args = function ? marshal_new(&store, function->args) : NULL;
    if (!args || !marshal_fill(&store, function->args, args, given[FIELDS]))
        return NULL;
    const route_options options = {*args->routing, args->weights, args->ids};
    return PyBytes_FromStringAndSize((const char *)&options, sizeof options);
}

static PyObject *route_directly(PyObject *module, PyObject *const *given, Py_ssize_t count)
{
    (void)module;
    enum { HANDLE, DEVICE, STREAM, THREADS, OPTIONS, LOGITS, BIAS, WEIGHTS, IDS, ARGUMENTS };
    if (count != ARGUMENTS || PyBytes_Size(given[OPTIONS]) != sizeof(route_options))
        return PyErr_Format(PyExc_TypeError, "expected %d arguments, with options", ARGUMENTS);
    route_options options;
    memcpy(&options, PyBytes_AsString(given[OPTIONS]), sizeof options);
    moe_route_args args = {.size = sizeof args, .routing = &options.routing};
    if (!tensor_read(given[LOGITS], given[DEVICE], &(path){NULL, "logits"}, 0, &args.logits) ||
        (given[BIAS] != Py_None &&
         !tensor_read(given[BIAS], given[DEVICE], &(path){NULL, "bias"}, 0, &options.routing.bias)))
        return NULL;
    const int64_t tokens = args.logits.shape[0];
    const int64_t top_k = options.routing.top_k;
    args.weights =
        moe_tensor_2d(PyLong_AsVoidPtr(given[WEIGHTS]), options.weights.dtype, tokens, top_k);
    args.ids = moe_tensor_2d(PyLong_AsVoidPtr(given[IDS]), options.ids.dtype, tokens, top_k);
    const moe_context context = {.size = sizeof context,
                                 .device = device_read(given[HANDLE]),
                                 .stream = PyLong_AsVoidPtr(given[STREAM]),
                                 .threads = (int32_t)PyLong_AsLong(given[THREADS])};
    if (PyErr_Occurred())
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = moe_route_forward(&context, &args);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(status == MOE_OK);
}

PyMethodDef route_methods[] = {
    {"route_options", (PyCFunction)(void (*)(void))route_options_new, METH_FASTCALL, NULL},
    {"route", (PyCFunction)(void (*)(void))route_directly, METH_FASTCALL, NULL},
    {0}};
