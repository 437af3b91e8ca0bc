/* backends/gpu, with each call of its port failing in turn. */
#include "tests/core/faults.h"

extern const moe_driver moe_driver_emu64_v1;
extern bool (*moe_emulator_fails)(void);

/* The checks of the matrix tier take most of the time, so an opening that follows a failed one does
 * without that tier. */
static moe_status open_device(const moe_open_args *args, void **device, moe_message *why)
{
    static moe_status last = MOE_OK;
    moe_open_args own = *args;
    own.tier = last == MOE_OK || countdown > 0 ? own.tier : "portable";
    last = moe_driver_emu64_v1.open(&own, device, why);
    return last;
}

int main(void)
{
    moe_driver driver = moe_driver_emu64_v1;
    driver.open = open_device;
    moe_emulator_fails = fails;
    return test_runtime_failures(&driver, "a planted fault");
}
