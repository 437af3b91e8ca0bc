/* The device allocations behind operands, for the harness alone. */
#ifndef MOE_TESTS_BLOCK_H
#define MOE_TESTS_BLOCK_H

#include "harness.h"

enum { GUARD_BYTES = MOE_BUFFER_ALIGNMENT, GUARD_VALUE = 0xFF };

typedef enum block_role {
    BLOCK_INPUT,
    BLOCK_OUTPUT,
    BLOCK_SAVED, /* an output whose bits may differ from run to run */
    BLOCK_WORKSPACE
} block_role;

typedef struct block {
    struct block *next;
    const char *name;
    block_role role;
    bool uploaded;
    int64_t bytes; /* with the guards */
    void *device;
    unsigned char *image;
    unsigned char *first; /* what the first pass left in an output */
    moe_tensor elements;  /* within the image, in memory order */
} block;

block *block_new(check *c, const char *name, block_role role, int64_t payload_bytes);
/* Memory with no image and no guards. The case is skipped if there is not enough. */
void *block_bare(check *c, int64_t bytes);
void block_free_newest(check *c);

#endif
