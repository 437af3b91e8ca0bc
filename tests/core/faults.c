#include "faults.h"

#include <errno.h>

atomic_long countdown;
atomic_long live_objects;

bool fails(void)
{
    return --countdown == 0;
}

void *counted(void *object)
{
    live_objects += object != NULL;
    return object;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names */
void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
int __real_posix_memalign(void **memory, size_t alignment, size_t bytes);
void __real_free(void *memory);

void *__wrap_malloc(size_t bytes)
{
    return fails() ? NULL : counted(__real_malloc(bytes));
}

void *__wrap_calloc(size_t count, size_t bytes)
{
    return fails() ? NULL : counted(__real_calloc(count, bytes));
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes)
{
    const int error = fails() ? ENOMEM : __real_posix_memalign(memory, alignment, bytes);
    live_objects += error == 0;
    return error;
}

void __wrap_free(void *memory)
{
    live_objects -= memory != NULL;
    __real_free(memory);
}
/* NOLINTEND(bugprone-reserved-identifier) */
