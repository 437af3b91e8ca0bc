/* Quantised weights to plain ones. The CPU's GEMMs dequantise as they go, so this serves other
 * drivers.
 */
#ifndef MOE_CPU_KERNELS_QUANT_DEQUANTISE_H
#define MOE_CPU_KERNELS_QUANT_DEQUANTISE_H

#include "backends/cpu/kernels/quant/formats.h"

static void dequantise_work(const void *job, const cpu_worker *worker)
{
    const moe_widen_desc *desc = job;
    const moe_tensor *out = &desc->out;
    for (int64_t task; cpu_claim(worker, &task);) {
        const int64_t expert = task / out->shape[1];
        const int64_t line = task % out->shape[1];
        const host_range rows = host_map_rows(&desc->map, expert, expert + 1);
        for (int64_t first = 0; rows.end > rows.begin && first < out->shape[2]; first += SPAN) {
            const int64_t count = host_min(SPAN, out->shape[2] - first);
            const quant_lines from = quant_lines_of(&desc->head, &desc->weight, &desc->scaling,
                                                    &desc->encoding, expert, line, first);
            moe_real values[SPAN];
            dequantise_line(values, &from, 0, count);
            narrow(host_at3(out, expert, line, first), out->dtype, 1, values, count);
        }
    }
}

static moe_status dequantise_weights(const moe_launch *launch, const void *argument)
{
    const moe_widen_desc *desc = argument;
    return moe_cpu_run(launch, desc->out.shape[0] * desc->out.shape[1], dequantise_work, desc);
}

#endif
