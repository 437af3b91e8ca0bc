/* Where slots go under expert parallelism. A work-item writes one element. */
#include "backends/opencl/kernels/tensor.h"

/* Word 0 of a slot's home is its rank, and word 1 its expert's number there. */
FUNCTION int home_of(tensor ids, tensor homes, int experts, int slot, int word)
{
    const long id = load_below(ids, at_slot(ids, slot), experts);
    return id < 0 ? -1 : ints(homes)[2 * id + word];
}

KERNEL(ITEMS)
void find_homes(TENSOR(ids), TENSOR(homes), TENSOR(row_to_slot), TENSOR(out), const int experts,
                const long elements)
{
    OPEN(ids);
    OPEN(homes);
    OPEN(row_to_slot);
    OPEN(out);
    const long element = (long)group_index() * ITEMS + item_index();
    if (element >= elements)
        return;
    const int choice = element % ids.columns;
    const int lead = row_to_slot.dtype ? ints(row_to_slot)[element / ids.columns] : (int)element;
    const int first = lead - lead % ids.columns;
    int rank = lead < 0 ? -1 : home_of(ids, homes, experts, lead, 0);
    for (int slot = first; !row_to_slot.dtype && slot < lead; slot++)
        if (home_of(ids, homes, experts, slot, 0) == rank)
            rank = -1;
    if (!row_to_slot.dtype || rank < 0)
        ints(out)[element] = rank;
    else if (home_of(ids, homes, experts, first + choice, 0) == rank)
        ints(out)[element] = home_of(ids, homes, experts, first + choice, 1);
    else
        ints(out)[element] = -1;
}
