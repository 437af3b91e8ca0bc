/* moe_row_map on the device, in its dense and planned forms. The arrays may be a caller's own, so
 * every value is clamped before it becomes an address. */
#ifndef MOE_GPU_SUPPORT_ROW_MAP_H
#define MOE_GPU_SUPPORT_ROW_MAP_H

#include "backends/gpu/support/operands.h"

namespace moe
{

/* The rows from `begin` up to `end`, which is never the smaller. */
struct Span {
    int begin;
    int end;

    __device__ int size() const
    {
        return end - begin;
    }

    __device__ bool holds(int64_t row) const
    {
        return row >= begin && row < end;
    }

    /* One of `parts` nearly equal runs. */
    __device__ Span part(unsigned index, unsigned parts) const
    {
        const unsigned each = ceil_div(unsigned(size()), parts), all = unsigned(size());
        return {begin + int(lesser(index * each, all)),
                begin + int(lesser(index * each + each, all))};
    }
};

struct RowMap {
    const int32_t *offsets;
    const int32_t *row_to_slot;
    const int32_t *slot_to_row;
    int32_t rows;
    int32_t experts;
    int32_t top_k;

    RowMap() = default;
    RowMap(const moe_row_map &map)
        : offsets(data_of<int32_t>(map.offsets)), row_to_slot(data_of<int32_t>(map.row_to_slot)),
          slot_to_row(data_of<int32_t>(map.slot_to_row)), rows(int32_t(map.rows)),
          experts(greater(map.experts, 1)), top_k(greater(map.top_k, 1))
    {
    }

    __device__ int offset(int expert) const
    {
        return offsets ? clamp(offsets[expert], 0, rows) : expert > 0 ? rows : 0;
    }

    __device__ Span rows_of(int expert) const
    {
        const int begin = offset(expert);
        return {begin, greater(begin, offset(expert + 1))};
    }

    /* The rows that exist. */
    __device__ Span all_rows() const
    {
        const int begin = offset(0);
        return {begin, greater(begin, offset(experts))};
    }

    __device__ int slot_of(int row) const
    {
        return row_to_slot ? clamp(row_to_slot[row], 0, rows - 1) : row;
    }

    /* A slot's row, or -1 if it has none. */
    __device__ int row_of(int slot) const
    {
        const int row = slot_to_row ? slot_to_row[slot] : slot;
        return all_rows().holds(row) ? row : -1;
    }

    /* The expert of a row that exists. */
    __device__ int expert_of(int row) const
    {
        int low = 0;
        for (int high = experts; high - low > 1;) {
            const int middle = (low + high) / 2;
            if (offset(middle) <= row)
                low = middle;
            else
                high = middle;
        }
        return low;
    }

    /* Where an operand holds the vector of a row, whose slot is known. */
    __device__ int place(moe_place at, int row, int slot) const
    {
        return at == MOE_AT_ROW    ? row
               : at == MOE_AT_SLOT ? slot
                                   : int(unsigned(slot) / unsigned(top_k));
    }

    __device__ int place(moe_place at, int row) const
    {
        return at == MOE_AT_ROW ? row : place(at, row, slot_of(row));
    }
};

} // namespace moe
#endif
