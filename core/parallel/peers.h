/* The ranks of an expert-parallel layer, and the one small message by which they stay in step. */
#ifndef MOE_CORE_PARALLEL_PEERS_H
#define MOE_CORE_PARALLEL_PEERS_H

#include "core/parallel/transport.h"

/* What a rank tells each other one, at set-up and in every plan with exact counts. Both send the
 * same message, so that ranks which have come apart find out instead of hanging. */
enum {
    NOTE_ROWS,  /* that this rank will send there, or one of the NOTE_ values below */
    NOTE_PHASE, /* 0 at set-up, and 1 in a plan */
    NOTE_EXPERTS,
    NOTE_TOP_K,
    NOTE_HIDDEN,
    NOTE_DTYPE,
    NOTE_ROWS_PER_PEER,
    NOTE_PLACEMENT, /* a hash, in two words */
    NOTE_WORDS = NOTE_PLACEMENT + 2
};

enum { NOTE_REFUSES = -1, NOTE_HAS_REFUSED = -2 };

struct moe_peers {
    moe_device *device;
    moe_transport transport;
    moe_peers_args agreed; /* without its placement */
    int32_t note[NOTE_WORDS];
    bool has_refused;    /* a send or a return, which the next plan must own up to */
    moe_counts one_each; /* of a note or a flag */
    int32_t *host_notes; /* a copy of `notes` */
    moe_tensor notes;    /* int32 [2*ranks,NOTE_WORDS]: those sent, then those received */
    moe_tensor homes;    /* int32 [E,2]: each expert's rank, and its number there */
    moe_tensor ranks;    /* int32 [ranks]: 0, 1, 2 and so on */
    moe_tensor zeros;    /* int32 [ranks,1] */
};

/* Enqueues a copy of `counts`, int32 [ranks], into the notes. */
void moe_peers_note_rows(moe_call *call, const moe_peers *peers, moe_tensor counts);

/* Exchanges the notes and waits for them. `own` is the status of this rank's call so far, and the
 * result is MOE_OK on every rank or on none. */
moe_status moe_peers_confer(moe_peers *peers, void *stream, moe_status own);

/* After conferring: the rows that go to each rank, and that come from each. */
void moe_peers_read_rows(const moe_peers *peers, moe_counts to, moe_counts from);

#endif
