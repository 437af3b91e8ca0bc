/* The life of one case. */
#include "block.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void check_fail(check *c, const char *format, ...)
{
    FILE *to = c->observer ? stderr : stdout; /* a benchmark's output may be JSON */
    va_list arguments;
    va_start(arguments, format);
    fprintf(to, "FAIL %s%s%s: ", c->name, c->stage ? ", " : "", c->stage ? c->stage : "");
    vfprintf(to, format, arguments);
    fputc('\n', to);
    fflush(to);
    va_end(arguments);
    c->failed = true;
}

void check_stop(check *c)
{
    longjmp(c->exit, 1);
}

void check_status(check *c, const char *call, moe_status status)
{
    if (status == MOE_OK)
        return;
    if (status == MOE_ERROR_UNSUPPORTED && c->may_decline)
        c->skipped = true;
    else
        check_fail(c, "%.*s gave status %d: %s", (int)strcspn(call, "("), call, status,
                   moe_error_get());
    check_stop(c);
}

void check_case(check *c, void (*run)(check *c, const void *row), const void *row)
{
    const int64_t mark = ref_mark();
    c->placement = ((const case_head *)row)->placement;
    c->dense = ((const case_head *)row)->dense;
    c->context.size = sizeof c->context;
    c->context.device = c->device;
    for (const char *letter = c->name; *letter; letter++)
        c->seed = c->seed * 131 + (unsigned char)*letter;
    if (!setjmp(c->exit)) {
        run(c, row);
        if (c->comparisons == 0)
            check_fail(c, "nothing was compared");
    }
    while (c->blocks)
        block_free_newest(c);
    ref_release(mark);
}
