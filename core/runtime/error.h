/* The calling thread's error text. */
#ifndef MOE_CORE_RUNTIME_ERROR_H
#define MOE_CORE_RUNTIME_ERROR_H

#include <moe/moe.h>

#include <stdarg.h>

#if defined(__MINGW32__) && !defined(__clang__) /* there "printf" means Microsoft's, from C89 */
#define MOE_PRINTF(string, first) __attribute__((format(gnu_printf, string, first)))
#elif defined(__GNUC__)
#define MOE_PRINTF(string, first) __attribute__((format(printf, string, first)))
#else
#define MOE_PRINTF(string, first)
#endif

/* Sets the text and returns `status`. */
moe_status moe_fail(moe_status status, const char *format, ...) MOE_PRINTF(2, 3);

#endif
