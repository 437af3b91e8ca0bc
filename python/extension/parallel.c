/* moe/parallel.h's objects, over a transport that is a Python callable. */
#include "python/extension/module.h"

#include <moe/parallel.h>

static const char peers_tag[] = "moe_peers";

typedef struct python_peers {
    moe_peers *peers;
    PyObject *all_to_all;
    int32_t ranks;
} python_peers;

static PyObject *list_of(const int32_t *counts, int32_t ranks)
{
    PyObject *list = PyList_New(ranks);
    for (int32_t rank = 0; list && rank < ranks; rank++) {
        PyObject *count = PyLong_FromLong(counts[rank]);
        if (!count || PyList_SetItem(list, rank, count) != 0)
            Py_CLEAR(list);
    }
    return list;
}

/* An exception stays set, and raise_status passes it on. */
static const char *all_to_all(void *user, void *stream, const moe_transfer *transfers,
                              int32_t count)
{
    (void)stream; /* PyTorch's current one */
    const python_peers *own = user;
    const PyGILState_STATE lock = PyGILState_Ensure();
    for (const moe_transfer *t = transfers; t < transfers + count && !PyErr_Occurred(); t++)
        Py_XDECREF(PyObject_CallFunction(
            own->all_to_all, "KNKNL", (unsigned long long)(uintptr_t)t->send,
            list_of(t->send_counts, own->ranks), (unsigned long long)(uintptr_t)t->receive,
            list_of(t->receive_counts, own->ranks), (long long)t->row_bytes));
    const bool failed = PyErr_Occurred() != NULL;
    PyGILState_Release(lock);
    return failed ? "torch.distributed raised an exception" : NULL;
}

static void free_peers(python_peers *own)
{
    moe_peers_close(own->peers);
    Py_DECREF(own->all_to_all);
    PyMem_Free(own);
}

static void close_peers(PyObject *capsule)
{
    free_peers(PyCapsule_GetPointer(capsule, peers_tag));
}

/* Whatever is wrong with the shapes is left for the library, which tells the other ranks. */
static PyObject *open_peers(PyObject *module, PyObject *given)
{
    (void)module;
    PyObject *handle = NULL;
    PyObject *callable = NULL;
    PyObject *placement = NULL;
    PyObject *dtype = NULL;
    unsigned long long stream = 0;
    moe_context context = {.size = sizeof context};
    moe_transport transport = {sizeof transport, .reach = MOE_REACH_STREAM,
                               .all_to_all = all_to_all};
    moe_peers_args args = {.size = sizeof args};
    if (!PyArg_ParseTuple(given, "OKOiiSiiOi", &handle, &stream, &callable, &transport.rank,
                          &transport.ranks, &placement, &args.top_k, &args.hidden, &dtype,
                          &args.rows_per_peer))
        return NULL;
    context.device = device_read(handle);
    context.stream = (void *)(uintptr_t)stream; /* NOLINT(performance-no-int-to-ptr) */
    args.placement = (const void *)PyBytes_AsString(placement);
    args.experts = (int32_t)(PyBytes_Size(placement) / (Py_ssize_t)sizeof(int32_t));
    args.dtype = dtype_find(dtype);
    python_peers *own = context.device ? PyMem_Malloc(sizeof *own) : NULL;
    if (!own)
        return context.device ? PyErr_NoMemory() : NULL;
    *own = (python_peers){NULL, Py_NewRef(callable), transport.ranks};
    transport.user = own;
    const moe_status status = moe_peers_open(&context, &transport, &args, &own->peers);
    PyObject *capsule =
        status == MOE_OK ? PyCapsule_New(own, peers_tag, close_peers) : raise_status(status);
    if (!capsule)
        free_peers(own);
    return capsule;
}

static void close_exchange(PyObject *capsule)
{
    moe_exchange_close(PyCapsule_GetPointer(capsule, NULL));
    Py_DECREF(PyCapsule_GetContext(capsule));
}

/* The exchange keeps its peers alive. */
static PyObject *open_exchange(PyObject *module, PyObject *peers)
{
    (void)module;
    const python_peers *own = PyCapsule_GetPointer(peers, peers_tag);
    moe_exchange *exchange = NULL;
    if (!own)
        return NULL;
    const moe_status status = moe_exchange_open(own->peers, &exchange);
    PyObject *capsule =
        status == MOE_OK ? PyCapsule_New(exchange, NULL, close_exchange) : raise_status(status);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(peers));
    else
        moe_exchange_close(exchange);
    return capsule;
}

static PyObject *exchange_rows(PyObject *module, PyObject *capsule)
{
    (void)module;
    const moe_exchange *exchange = PyCapsule_GetPointer(capsule, NULL);
    return exchange ? PyLong_FromLongLong(moe_exchange_rows(exchange)) : NULL;
}

PyMethodDef parallel_methods[] = {{"open_peers", open_peers, METH_VARARGS, NULL},
                                  {"open_exchange", open_exchange, METH_O, NULL},
                                  {"exchange_rows", exchange_rows, METH_O, NULL},
                                  {0}};
