/* backends/gpu, with each call of its port failing in turn. */
#include "tests/core/faults.h"

extern const moe_driver moe_driver_emu64_v1;
extern bool (*moe_emulator_fails)(void);

int main(void)
{
    moe_emulator_fails = fails;
    return test_runtime_failures(&moe_driver_emu64_v1, "a planted fault");
}
