/* libmoe._C: opens devices and makes calls. libmoe/_C.pyi gives the signatures. */
#include "python/extension/module.h"
#include "python/extension/marshal.h"

static const char device_tag[] = "moe_device";

moe_device *device_read(PyObject *handle)
{
    return PyCapsule_GetPointer(handle, device_tag);
}

PyObject *raise_status(moe_status status)
{
    PyObject *type = PyExc_RuntimeError;
    if (PyErr_Occurred()) /* in a transport */
        return NULL;
    if (status == MOE_ERROR_INVALID)
        type = PyExc_ValueError;
    else if (status == MOE_ERROR_UNSUPPORTED)
        type = PyExc_NotImplementedError;
    else if (status == MOE_ERROR_MEMORY)
        type = PyExc_MemoryError;
    return PyErr_Format(type, "%s", moe_error_get());
}

/* A device is never closed: by the time Python would do it, its runtime may be gone. */
static PyObject *open_device(PyObject *module, PyObject *name)
{
    (void)module;
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    moe_device *device = NULL;
    if (!text)
        return NULL;
    const moe_status status = moe_device_open(text, NULL, &device);
    return status == MOE_OK ? PyCapsule_New(device, device_tag, NULL) : raise_status(status);
}

static PyObject *describe(PyObject *module, PyObject *handle)
{
    (void)module;
    const moe_device *device = device_read(handle);
    moe_device_info info = {.size = sizeof info};
    if (!device)
        return NULL;
    const moe_status status = moe_device_describe(device, &info);
    return status == MOE_OK ? Py_BuildValue("sss", info.backend, info.name, info.tiers)
                            : raise_status(status);
}

/* One call. The first five arguments of `run` and `measure` are the same. */
enum { ENTRY, HANDLE, ARGS, OUTPUTS, GRADS, MEASURE_ARGUMENTS };
enum { DEVICE = MEASURE_ARGUMENTS, STREAM, THREADS, FLAGS, ALLOCATE, SAVE, RUN_ARGUMENTS };

typedef struct call {
    const entry *function;
    moe_context context;
    moe_sizes sizes;
    void *args;
    void *grads;
    arena store;
} call;

static bool read_structs(call *c, PyObject *const *given, PyObject *device)
{
    c->store.device = device;
    c->store.used = 0;
    c->grads = NULL;
    c->function = PyCapsule_GetPointer(given[ENTRY], NULL);
    c->context = (moe_context){.size = sizeof c->context};
    c->context.device = c->function ? device_read(given[HANDLE]) : NULL;
    if (!c->context.device)
        return false;
    const layout *args = c->function->args;
    const layout *grads = c->function->grads;
    c->args = marshal_new(&c->store, args);
    if (!marshal_fill(&c->store, args, c->args, given[ARGS]) ||
        !marshal_fill(&c->store, args, c->args, given[OUTPUTS]))
        return false;
    c->grads = grads ? marshal_new(&c->store, grads) : NULL;
    return !grads || (c->grads && marshal_fill(&c->store, grads, c->grads, given[GRADS]));
}

static bool measure_sizes(call *c)
{
    c->sizes = (moe_sizes){0};
    c->context.measure = &c->sizes;
    const moe_status status = c->function->call(&c->context, c->args, c->grads);
    c->context.measure = NULL;
    return status == MOE_OK || raise_status(status);
}

static PyObject *measure(PyObject *module, PyObject *const *given, Py_ssize_t count)
{
    (void)module;
    call c;
    if (count != MEASURE_ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "expected %d arguments", MEASURE_ARGUMENTS);
    if (!read_structs(&c, given, NULL) || !measure_sizes(&c))
        return NULL;
    return Py_BuildValue("LL", (long long)c.sizes.workspace, (long long)c.sizes.saved);
}

/* A new reference to the tensor that holds the buffer, or to None if no bytes are wanted. */
static PyObject *allocate(PyObject *allocator, int64_t bytes, moe_buffer *buffer)
{
    if (bytes == 0)
        return Py_NewRef(Py_None);
    PyObject *tensor = PyObject_CallFunction(allocator, "L", (long long)bytes);
    if (tensor && !buffer_read(tensor, buffer))
        Py_CLEAR(tensor);
    return tensor;
}

static bool launch(call *c, PyObject *allocator)
{
    PyObject *workspace = allocate(allocator, c->sizes.workspace, &c->context.workspace);
    if (!workspace)
        return false;
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = c->function->call(&c->context, c->args, c->grads);
    PyEval_RestoreThread(thread);
    /* PyTorch's allocator gives these bytes only to work that comes later on the same stream. */
    Py_DECREF(workspace);
    return status == MOE_OK || raise_status(status);
}

static PyObject *run(PyObject *module, PyObject *const *given, Py_ssize_t count)
{
    (void)module;
    call c;
    if (count != RUN_ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "expected %d arguments", RUN_ARGUMENTS);
    if (!read_structs(&c, given, given[DEVICE]))
        return NULL;
    c.context.stream = PyLong_AsVoidPtr(given[STREAM]);
    c.context.threads = (int32_t)PyLong_AsLong(given[THREADS]);
    c.context.flags = (uint32_t)PyLong_AsLong(given[FLAGS]);
    if (PyErr_Occurred() || !measure_sizes(&c))
        return NULL;
    if (given[ALLOCATE] == Py_None)
        return PyLong_FromLongLong(c.sizes.workspace);

    const field *f = given[SAVE] == Py_True ? marshal_find(c.function->args, "saved") : NULL;
    PyObject *saved =
        f ? allocate(given[ALLOCATE], c.sizes.saved, (moe_buffer *)((char *)c.args + f->offset))
          : Py_NewRef(Py_None);
    if (saved && !launch(&c, given[ALLOCATE]))
        Py_CLEAR(saved);
    return saved;
}

static PyMethodDef methods[] = {
    {"open_device", open_device, METH_O, NULL},
    {"describe", describe, METH_O, NULL},
    {"measure", (PyCFunction)(void (*)(void))measure, METH_FASTCALL, NULL},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {0}};

static bool add_entries(PyObject *module)
{
    PyObject *table = PyDict_New();
    bool ok = table && PyModule_AddObjectRef(module, "entries", table) == 0;
    for (const entry *e = entries; ok && e->name; e++) {
        PyObject *capsule = PyCapsule_New((void *)e, NULL, NULL);
        ok = capsule && PyDict_SetItemString(table, e->name, capsule) == 0;
        Py_XDECREF(capsule);
    }
    Py_XDECREF(table);
    return ok;
}

PyMODINIT_FUNC PyInit__C(void) /* NOLINT: Python chooses this name */
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "libmoe._C", .m_size = -1,
                                     .m_methods = methods};
    PyObject *module = tensor_prepare() && marshal_prepare() ? PyModule_Create(&definition) : NULL;
    if (module && (!add_entries(module) || PyModule_AddFunctions(module, parallel_methods) != 0 ||
                   PyModule_AddFunctions(module, route_methods) != 0 ||
                   PyModule_AddFunctions(module, pool_methods) != 0 ||
                   PyModule_AddStringConstant(module, "version", moe_version_get()) != 0 ||
                   PyModule_AddIntMacro(module, MOE_BUFFER_ALIGNMENT) != 0 ||
                   PyModule_AddIntMacro(module, MOE_BATCH_INVARIANT) != 0 ||
                   PyModule_AddIntMacro(module, MOE_ALLOW_FP8) != 0 ||
                   PyModule_AddIntMacro(module, MOE_ALLOW_INT8) != 0 ||
                   PyModule_AddIntMacro(module, MOE_SPARE_CALLER) != 0 ||
                   PyModule_AddIntMacro(module, MOE_ALLOW_TF32) != 0))
        Py_CLEAR(module);
    return module;
}
