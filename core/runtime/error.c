#include "core/runtime/error.h"

#include <stdio.h>

static _Thread_local char message[1024];

moe_status moe_fail(moe_status status, const char *format, ...)
{
    va_list list;
    va_start(list, format);
    (void)vsnprintf(message, sizeof message, format, list);
    va_end(list);
    return status;
}

const char *moe_error_get(void)
{
    return message;
}

const char *moe_version_get(void)
{
    return MOE_VERSION_TEXT;
}
