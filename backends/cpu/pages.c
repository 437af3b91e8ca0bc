#include "backends/cpu/pages.h"

#include <moe/tensor.h>

#include <stdlib.h>

#ifdef _WIN32
#include <malloc.h>

void *moe_cpu_allocate_pages(int64_t bytes)
{
    return _aligned_malloc((size_t)bytes, MOE_BUFFER_ALIGNMENT);
}

void moe_cpu_free_pages(void *memory)
{
    _aligned_free(memory);
}
#else
#include <sys/mman.h>

void *moe_cpu_allocate_pages(int64_t bytes)
{
    const int64_t huge_page = 2 << 20;
    void *memory = NULL;
    if (posix_memalign(&memory, (size_t)(bytes < huge_page ? MOE_BUFFER_ALIGNMENT : huge_page),
                       (size_t)bytes) != 0)
        return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= huge_page)
        madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

void moe_cpu_free_pages(void *memory)
{
    free(memory);
}
#endif
