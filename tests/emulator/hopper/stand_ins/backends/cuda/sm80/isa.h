#ifndef MOE_EMULATOR_SM80_ISA_H
#define MOE_EMULATOR_SM80_ISA_H

#include "tests/emulator/hopper/barriers.h"
#include "tests/emulator/isa.h"

namespace moe::sm80
{

struct Isa : emulator::Sm80Isa {
    template <bool Transposed>
    static void ldmatrix(uint32_t row, uint32_t *words)
    {
        Sm80Isa::ldmatrix<Transposed>(words, emulator::in_shared(row, 16));
    }
};

} // namespace moe::sm80
#endif
