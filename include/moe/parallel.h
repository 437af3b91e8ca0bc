/* Expert parallelism. Each rank holds its own tokens and a share of the experts. A step is:
 *
 *     moe_exchange_plan                       which rank needs which token
 *     moe_exchange_send     x -> rows         backward:  d_y -> d_y of the rows
 *     moe_experts_forward   rows -> y_rows               moe_experts_backward
 *     moe_exchange_return   y_rows -> y                  d_rows -> d_x
 *
 * Here a *row* is one token on its way to one rank: it travels once, however many of that rank's
 * experts it chose, and comes back as one partial sum.
 *
 * The rules of moe.h hold, but for these:
 *  - moe_peers_open and the three calls above are collective. Every rank makes them in the same
 *    order, from one thread at a time. Measuring is not collective.
 *  - moe_peers_open waits, and so does moe_exchange_plan with exact counts. Sending and returning
 *    wait if the transport does.
 *  - A refused call still takes part, with no rows, for which it allocates and waits. The rest of
 *    that exchange's calls must still be made, and are refused in the same way. Pass null `args`
 *    to withdraw from an exchange for a reason of your own. */
#ifndef MOE_PARALLEL_H
#define MOE_PARALLEL_H

#include "moe.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The transport. parallel_mpi.h and parallel_nccl.h each make one. ------------------------ */

/* One all-to-all. Rank p gets send_counts[p] rows of `send`, from row send_offsets[p] on, and its
 * rows arrive likewise. Each offset is the sum of the counts before it. */
typedef struct moe_transfer {
    const void *send;
    void *receive;
    int64_t row_bytes;          /* under 2^31 */
    const int32_t *send_counts; /* these four are in host memory, [ranks] */
    const int32_t *send_offsets;
    const int32_t *receive_counts;
    const int32_t *receive_offsets;
} moe_transfer;

typedef int32_t moe_reach;
enum {
    MOE_REACH_HOST = 0,   /* it blocks, on host memory: a GPU's rows are copied there and back */
    MOE_REACH_DEVICE = 1, /* it blocks, on the device's addresses: the stream is finished first */
    MOE_REACH_STREAM = 2  /* it enqueues on the stream, on the device's addresses */
};

typedef struct moe_transport {
    uint64_t size;
    int32_t rank;
    int32_t ranks; /* at most 65535 */
    moe_reach reach;
    int32_t reserved;
    /* Makes `count` transfers, in order or at once. Returns NULL, or a text that says what failed.
     */
    const char *(*all_to_all)(void *user, void *stream, const moe_transfer *transfers,
                              int32_t count);
    void *user;
} moe_transport;

/* ---- Set-up ---------------------------------------------------------------------------------- */

/* The ranks and what they have agreed. It serves every layer of one shape. */
typedef struct moe_peers moe_peers;

/* If one rank's differ from another's, or are refused, moe_peers_open fails on every rank. */
typedef struct moe_peers_args {
    uint64_t size;
    /* Optional, in host memory, [E]: each expert's rank. A rank numbers its own experts in the
     * order of their ids. By default rank r holds ids r*E/ranks up to (r+1)*E/ranks, rounded down.
     */
    const int32_t *placement;
    int32_t experts; /* E, over all ranks */
    int32_t top_k;
    int32_t hidden;  /* H */
    moe_dtype dtype; /* of the vectors. Routing weights are fp32, or fp64 beside fp64 */
    /* 0 for exact counts. Else exactly this many rows go to each rank, and nothing is read on the
     * host: spare rows have no slots, and the last tokens that do not fit are dropped. */
    int32_t rows_per_peer;
    int32_t reserved;
} moe_peers_args;

/* Uses the context's device and stream. The transport is copied; its `user` must outlive `peers`.
 */
MOE_API moe_status moe_peers_open(const moe_context *context, const moe_transport *transport,
                                  const moe_peers_args *args, moe_peers **peers);
MOE_API void moe_peers_close(moe_peers *peers);

/* The host's half of one plan, from forward to backward. Planning again reuses it. Opening one is
 * local, and cheap. It is valid while its peers are open, and may be closed after them. */
typedef struct moe_exchange moe_exchange;

MOE_API moe_status moe_exchange_open(moe_peers *peers, moe_exchange **exchange);
MOE_API void moe_exchange_close(moe_exchange *exchange);

/* ---- A step ---------------------------------------------------------------------------------- */

typedef struct moe_exchange_plan_args {
    uint64_t size;
    moe_tensor ids;         /* [T,k], int32 or int64; an id outside [0,E) is absent */
    moe_tensor live_tokens; /* optional int32 [1]: later tokens stay here, and give zeros */
    moe_tensor dropped;     /* out, int32 [1]: rows that did not fit; optional with exact counts */
    moe_buffer saved;       /* out: the device's half of the plan */
} moe_exchange_plan_args;

/* With exact counts it fails on every rank or on none, and if it fails the step is over: the others
 * get MOE_ERROR_PEER. They get it too if a rank's send or return was refused since its last plan.
 */
MOE_API moe_status moe_exchange_plan(moe_exchange *exchange, const moe_context *context,
                                     const moe_exchange_plan_args *args);

/* R, the rows that this rank receives under the last plan. */
MOE_API int64_t moe_exchange_rows(const moe_exchange *exchange);

/* Sending reads the tokens' side and writes the rows' side. Returning does the reverse, and gives
 * each token the sum of its rows. The rows' side is dense, in the order of rank and then token. */
typedef struct moe_exchange_args {
    uint64_t size;
    moe_tensor x;           /* [T,H] */
    moe_tensor weights;     /* optional [T,k], with a unit inner stride */
    moe_tensor rows;        /* [R,H] */
    moe_tensor row_weights; /* [R,k], given with `weights` */
    moe_tensor row_ids;     /* optional out of a send, int32 [R,k]: this rank's experts, or -1 */
    moe_tensor refused;     /* out, int32 [ranks], with fixed rows only: 1 where a rank refused */
    moe_buffer saved;       /* as the plan wrote it */
} moe_exchange_args;

MOE_API moe_status moe_exchange_send(moe_exchange *exchange, const moe_context *context,
                                     const moe_exchange_args *args);
MOE_API moe_status moe_exchange_return(moe_exchange *exchange, const moe_context *context,
                                       const moe_exchange_args *args);

#ifdef __cplusplus
}
#endif
#endif
