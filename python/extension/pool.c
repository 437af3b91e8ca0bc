/* Large CPU buffers that need few page faults.
 *
 * A weight's gradient is fresh memory at every step, and faulting it in can take as long as
 * computing it. So large buffers get huge pages, and are kept for the next step when their last
 * tensor has gone. The kernel may take a kept buffer's pages back, and does when memory is short.
 *
 * This is C because a finaliser in Python would swallow Ctrl-C. The GIL guards the list. */
#include "python/extension/module.h"

#include <sys/mman.h>
#include <sys/resource.h>

#if !defined(MADV_FREE) && defined(__linux__)
#define MADV_FREE 8 /* since Linux 4.5, but not in the older headers that conda builds with */
#endif

enum { HUGE_PAGE = 2 << 20 };

typedef struct block {
    struct block *older;
    char *mapping; /* a huge page longer than `bytes`, so that those can start on one */
    size_t bytes;
} block;

static block *newest_spare;
static size_t lent_bytes;
static size_t most_lent_bytes;

static char *first_page(const block *b)
{
    return b->mapping + -(uintptr_t)b->mapping % HUGE_PAGE;
}

/* Unmaps the oldest spare blocks, leaving at most so many bytes. */
static void trim(size_t room)
{
    block **link = &newest_spare;
    for (; *link && (*link)->bytes <= room; link = &(*link)->older)
        room -= (*link)->bytes;
    while (*link) {
        block *b = *link;
        *link = b->older;
        munmap(b->mapping, b->bytes + HUGE_PAGE);
        PyMem_Free(b);
    }
}

/* These limits count a spare block in full, and PyTorch would run out of memory beside it. */
static bool is_memory_capped(void)
{
    struct rlimit space;
    struct rlimit data;
    return getrlimit(RLIMIT_AS, &space) != 0 || space.rlim_cur != RLIM_INFINITY ||
           getrlimit(RLIMIT_DATA, &data) != 0 || data.rlim_cur != RLIM_INFINITY;
}

static void take_back(block *b)
{
    lent_bytes -= b->bytes;
    b->older = newest_spare;
    newest_spare = b;
    if (is_memory_capped() || madvise(first_page(b), b->bytes, MADV_FREE) != 0)
        trim(0);
}

static void end_loan(PyObject *capsule)
{
    take_back(PyCapsule_GetPointer(capsule, NULL));
}

static block *take_spare(size_t bytes)
{
    block **link = &newest_spare;
    while (*link && (*link)->bytes != bytes)
        link = &(*link)->older;
    block *b = *link;
    if (b)
        *link = b->older;
    return b;
}

static block *map_block(size_t bytes)
{
    char *mapping =
        mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) /* NOLINT(performance-no-int-to-ptr) */
        return NULL;
    block *b = PyMem_Malloc(sizeof *b);
    if (!b) {
        munmap(mapping, bytes + HUGE_PAGE);
        return NULL;
    }
    *b = (block){NULL, mapping, bytes};
#ifdef MADV_HUGEPAGE
    madvise(first_page(b), bytes, MADV_HUGEPAGE);
#endif
    return b;
}

static PyObject *pool_lend(PyObject *module, PyObject *given)
{
    (void)module;
    const Py_ssize_t size = PyLong_AsSsize_t(given);
    if (size < 0)
        return PyErr_NoMemory();
    size_t unit = HUGE_PAGE; /* grows with the size, so that nearby sizes share a block */
    while (unit <= (size_t)size / 16)
        unit *= 2;
    const size_t bytes = ((size_t)size + unit - 1) / unit * unit;
    block *b = take_spare(bytes);
    if (!b) {
        trim(most_lent_bytes);
        b = map_block(bytes);
    }
    if (!b) {
        trim(0);
        b = map_block(bytes);
    }
    if (!b) /* PyTorch's own allocator raises this type too */
        return PyErr_Format(PyExc_RuntimeError, "out of memory: cannot allocate %zd bytes", size);
    lent_bytes += bytes;
    most_lent_bytes = lent_bytes > most_lent_bytes ? lent_bytes : most_lent_bytes;
    PyObject *loan = PyCapsule_New(b, NULL, end_loan);
    if (!loan) {
        take_back(b);
        return NULL;
    }
    return Py_BuildValue("KN", (unsigned long long)(uintptr_t)first_page(b), loan);
}

static PyObject *pool_release(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    trim(0);
    most_lent_bytes = lent_bytes;
    return Py_NewRef(Py_None);
}

PyMethodDef pool_methods[] = {
    {"pool_lend", pool_lend, METH_O, NULL}, {"pool_release", pool_release, METH_NOARGS, NULL}, {0}};
