/* Whether this process's threads have had to wait for a processor. Linux counts that for each. */
#include "bench.h"

#ifdef __linux__
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

processor_time processor_time_so_far(void)
{
    processor_time total = {0, 0};
    glob_t threads;
    if (glob("/proc/self/task/*/schedstat", 0, NULL, &threads) != 0)
        return total;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char line[128];
        char *rest;
        FILE *file = fopen(threads.gl_pathv[i], "r");
        if (!file)
            continue;
        if (fgets(line, sizeof line, file)) {
            total.running += strtod(line, &rest);
            total.waiting += strtod(rest, NULL);
        }
        fclose(file);
    }
    globfree(&threads);
    return total;
}
#else
processor_time processor_time_so_far(void)
{
    return (processor_time){0, 0};
}
#endif

bool was_busy_since(processor_time start)
{
    const processor_time now = processor_time_so_far();
    return now.waiting - start.waiting > 0.2 * (now.running - start.running);
}
