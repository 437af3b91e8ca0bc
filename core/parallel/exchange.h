/* The calls of an expert-parallel step. An exchange's plan (exchange.c) is an ordinary one whose
 * "experts" are the ranks, after each token's repeated ranks have been struck out. Sending
 * (send_return.c) is then a dispatch and an all-to-all, and returning is an all-to-all and a
 * combine.
 *
 * The size of every message follows from the set-up and the plan alone. So a rank can play its part
 * in a call whatever is wrong with that call's arguments. */
#ifndef MOE_CORE_PARALLEL_EXCHANGE_H
#define MOE_CORE_PARALLEL_EXCHANGE_H

#include "core/parallel/peers.h"
#include "core/runtime/check.h"

typedef enum moe_exchange_state {
    UNPLANNED, /* as it is on every rank */
    PLANNED,
    WITHDRAWN /* this rank takes part with no rows until the next plan */
} moe_exchange_state;

struct moe_exchange {
    moe_peers *peers;
    moe_exchange_state state;
    int64_t tokens;
    moe_counts to;
    moe_counts from;
};

typedef struct moe_saved_plan {
    moe_tensor slot_to_row; /* [T,k]: a row for the first of a token's slots on each rank */
    moe_tensor row_to_slot; /* as many as the plan kernel writes */
    moe_tensor row_ids;     /* [the most rows that this rank can send,k] */
} moe_saved_plan;

static inline bool moe_rows_are_fixed(const moe_peers *peers)
{
    return peers->agreed.rows_per_peer > 0;
}

void moe_exchange_begin(moe_call *call, const moe_peers *peers, const moe_context *context);

/* Each rank may send another a share of the slots that one call takes, so that none can be sent
 * more than it can count. */
void moe_exchange_check_tokens(moe_call *call, const moe_peers *peers, int64_t tokens);

/* Lays out `saved`, as every call of an exchange does. */
moe_saved_plan moe_exchange_take_plan(moe_call *call, const moe_peers *peers, int64_t tokens);

#endif
