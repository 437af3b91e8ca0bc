/* Types and shapes as error messages spell them. */
#ifndef MOE_CORE_RUNTIME_TEXT_H
#define MOE_CORE_RUNTIME_TEXT_H

#include <moe/tensor.h>

#include <stdbool.h>

enum { MOE_TEXT_BYTES = 128 };

/* Lengths in a pattern that match more than one value. */
enum { MOE_ANY = -1, MOE_POSITIVE = -2 };

const char *moe_dtype_name(moe_dtype dtype);

/* These fill `text` and return it. `dtypes` has bit d set for dtype d. */
const char *moe_dtypes_text(char text[MOE_TEXT_BYTES], unsigned dtypes);
const char *moe_lengths_text(char text[MOE_TEXT_BYTES], int rank, const int64_t *length,
                             bool is_pattern);
const char *moe_tensor_text(char text[MOE_TEXT_BYTES], const moe_tensor *tensor);

#endif
