#include "core/runtime/structs.h"

#include "core/runtime/error.h"

#include <inttypes.h>
#include <string.h>

/* Far more than any struct will reach: a larger size was never initialised. */
enum { LARGEST_STRUCT = 16384 };

static moe_status read_size(const char *name, const void *given, uint64_t *size)
{
    memcpy(size, given, sizeof *size);
    if (*size <= sizeof *size || *size % sizeof *size != 0 || *size > LARGEST_STRUCT)
        return moe_fail(MOE_ERROR_INVALID, "%s.size: expected the struct's sizeof, got %" PRIu64,
                        name, *size);
    return MOE_OK;
}

moe_status moe_struct_read(const char *name, void *own, size_t own_size, const void *given)
{
    uint64_t size = 0;
    memset(own, 0, own_size);
    const moe_status status = given ? read_size(name, given, &size) : MOE_OK;
    if (!given || status != MOE_OK)
        return status;
    for (size_t i = own_size; i < size; i++)
        if (((const unsigned char *)given)[i] != 0)
            return moe_fail(MOE_ERROR_INVALID,
                            "%s: sets a field at byte %zu, which libmoe %s does not know", name, i,
                            moe_version_get());
    memcpy(own, given, size < own_size ? size : own_size);
    return MOE_OK;
}

moe_status moe_struct_write(const char *name, void *given, const void *own, size_t own_size)
{
    uint64_t size = 0;
    if (!given)
        return moe_fail(MOE_ERROR_INVALID, "%s: missing", name);
    const moe_status status = read_size(name, given, &size);
    if (status != MOE_OK)
        return status;
    memset(given, 0, size);
    memcpy(given, own, size < own_size ? size : own_size);
    memcpy(given, &size, sizeof size);
    return MOE_OK;
}
