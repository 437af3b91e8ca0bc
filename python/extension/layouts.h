/* The C API as data: where each field of each struct lies, and which structs each call takes. */
#ifndef MOE_PYTHON_LAYOUTS_H
#define MOE_PYTHON_LAYOUTS_H

#include <moe/moe.h>

typedef enum field_kind {
    FIELD_TENSOR,
    FIELD_BYTES,  /* a tensor that may also be uint8 */
    FIELD_SCALES, /* a tensor whose bytes, if it is uint8, are E8M0 scales */
    FIELD_BUFFER,
    FIELD_CAPSULE, /* a pointer, in a capsule with no name */
    FIELD_INT32,
    FIELD_INT64,
    FIELD_REAL,
    FIELD_NONZERO, /* a real whose zero would be taken for the default */
    FIELD_ENUM,
    FIELD_STRUCT
} field_kind;

typedef struct field {
    const char *name;
    field_kind kind;
    size_t offset;
    const char *const *choices;  /* of an enum, by value, up to a null */
    const struct layout *target; /* of a pointer to a struct */
} field;

typedef struct layout {
    size_t size;
    const field *fields; /* up to one with no name */
} layout;

typedef struct entry {
    const char *name;
    const layout *args;
    const layout *grads; /* null unless it is a backward call, or one of an exchange */
    moe_status (*call)(const moe_context *context, const void *args, const void *grads);
} entry;

/* Up to one with no name. */
extern const entry entries[];

#endif
