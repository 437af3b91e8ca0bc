// Every header must be valid C++, and what it declares must link.
#include <moe/compat.h>
#include <moe/driver.h>
#include <moe/parallel.h>

#include <array>
#include <iostream>

int main()
{
    std::array<float, 4> logits = {0.F, 3.F, 1.F, 2.F};
    std::array<int32_t, 2> ids = {};
    std::array<float, 2> weights = {};
    moe_context context = {};
    moe_routing routing = {};
    moe_route_args args = {};
    context.size = sizeof context;
    routing.size = sizeof routing;
    routing.top_k = 2;
    args.size = sizeof args;
    args.routing = &routing;
    args.logits = moe_tensor_2d(logits.data(), MOE_F32, 1, 4);
    args.ids = moe_tensor_2d(ids.data(), MOE_I32, 1, 2);
    args.weights = moe_tensor_2d(weights.data(), MOE_F32, 1, 2);
    if (moe_device_open("cpu", nullptr, &context.device) != MOE_OK ||
        moe_route_forward(&context, &args) != MOE_OK) {
        std::cerr << moe_error_get() << '\n';
        return 1;
    }
    std::cout << "experts " << ids[0] << " and " << ids[1] << '\n';
    moe_device_close(context.device);
    moe_peers_close(nullptr);
    return moe_tiles_build(nullptr, nullptr) == MOE_OK || moe_driver_register(nullptr) == MOE_OK;
}
