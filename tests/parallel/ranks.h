/* Expert parallelism on real ranks. Every rank draws the same whole problem and takes its share. */
#ifndef MOE_TESTS_PARALLEL_RANKS_H
#define MOE_TESTS_PARALLEL_RANKS_H

#include "tests/conformance/harness.h"

#include <moe/parallel.h>

/* Runs every case on this rank, and returns how many failed. */
int run_ranks(moe_device *device, const moe_transport *transport);

/* The one given to run_ranks. */
extern moe_transport the_transport;

extern const case_table step_cases, refusal_cases;

#endif
