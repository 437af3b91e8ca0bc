/* Tables and products in the forms that other MoE stacks expect. The rules of moe.h hold here too;
 * docs/migrating.md sets each call beside the one it replaces. */
#ifndef MOE_COMPAT_H
#define MOE_COMPAT_H

#include "moe.h"

#ifdef __cplusplus
extern "C" {
#endif

/* triton_kernels' tile tables, for the B block sizes block, 2*block, 4*block and so on. */
typedef struct moe_tiles_args {
    uint64_t size;
    const moe_plan *plan;      /* offsets, and row_to_slot for its length */
    int64_t block;             /* a power of two, at least 16 */
    moe_tensor token_offs_pad; /* out, int32 [B,E+1]: the running sum of tiles */
    moe_tensor block_pid_map;  /* out, int32 [B,moe_tiles_length()]: 65536*tile + expert, or -1 */
} moe_tiles_args;

static inline int64_t moe_tiles_length(int64_t slots, int64_t experts)
{
    return slots <= experts ? slots : experts - 1 + (slots - experts + 16) / 16;
}

MOE_API moe_status moe_tiles_build(const moe_context *context, const moe_tiles_args *args);

/* vLLM's and SGLang's moe_align_block_size. L = T*k + E*(block - 1); the outputs are dense int32.
 */
typedef struct moe_blocks_args {
    uint64_t size;
    const moe_plan *plan; /* offsets and row_to_slot */
    int64_t block;
    moe_tensor sorted_token_ids;       /* out [L]: each expert's slots, padded with T*k */
    moe_tensor expert_ids;             /* out [ceil(L / block)]: each block's expert, or -1 */
    moe_tensor num_tokens_post_padded; /* out [1] */
} moe_blocks_args;

MOE_API moe_status moe_blocks_build(const moe_context *context, const moe_blocks_args *args);

/* Paddle's unreduced weight gradient: product[t,j] = d_y[t] * rows[index[t,j]], element by element,
 * and zeros where the index is outside [0,R). */
typedef struct moe_product_args {
    uint64_t size;
    moe_tensor rows;    /* [R,H] */
    moe_tensor index;   /* [T,k], int32 or int64 */
    moe_tensor d_y;     /* [T,H] */
    moe_tensor product; /* out [T,k,H] */
} moe_product_args;

MOE_API moe_status moe_product_build(const moe_context *context, const moe_product_args *args);

#ifdef __cplusplus
}
#endif
#endif
