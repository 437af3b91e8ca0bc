/* The job behind each kernel slot of moe_driver. */
#ifndef MOE_OPENCL_SLOTS_H
#define MOE_OPENCL_SLOTS_H

#include "backends/common/slots.h"
#include "backends/opencl/job.h"

#define DECLARE(op, slot, name, descriptor) void name(job *j, const descriptor *desc);
MOE_EACH_SLOT(DECLARE)
#undef DECLARE

/* The slots sorted by their id, with none dropped, in the scratch. */
moe_row_map sorted_slots(job *j, moe_tensor ids, int32_t experts);

#endif
