/* A Mixture-of-Experts layer, forward and backward, on whichever device MOE_BACKEND names. */
#include <moe/moe.h>
#include <stdio.h>
#include <stdlib.h>

enum { T = 64, H = 32, I = 48, E = 8, K = 2 };
static moe_device *device;

static void must(moe_status status)
{
    if (status != MOE_OK) {
        fprintf(stderr, "%s\n", moe_error_get());
        exit(1);
    }
}

/* Device memory holding `count` arbitrary numbers. It lasts as long as the program. */
static void *numbers(int count)
{
    static float host[E * 2 * I * H];
    void *memory;
    for (int i = 0; i < count; i++)
        host[i] = (float)(i * 37 % 101 - 50) / 100;
    must(moe_memory_allocate(device, 4LL * count, &memory));
    must(moe_memory_upload(device, NULL, memory, 0, host, 4LL * count));
    return memory;
}

#define MATRIX(a, b) moe_tensor_2d(numbers((a) * (b)), MOE_F32, a, b)
#define STACK(a, b) moe_tensor_3d(numbers(E *(a) * (b)), MOE_F32, E, a, b)

int main(void)
{
    must(moe_device_open(NULL, NULL, &device));
    moe_projection router = {sizeof router, .weight = MATRIX(E, H)};
    moe_projection gate_up = {sizeof gate_up, .weight = STACK(I + I, H)};
    moe_projection down = {sizeof down, .weight = STACK(H, I)};
    moe_routing routing = {sizeof routing, .top_k = K};
    moe_mlp experts = {sizeof experts, .gate_up = &gate_up, .down = &down};
    moe_layer_args layer = {sizeof layer,        .router = &router, .routing = &routing,
                            .experts = &experts, .x = MATRIX(T, H), .y = MATRIX(T, H)};

    /* Only the gradients asked for are computed: here the input's and the router's. */
    moe_projection_grads d_router = {sizeof d_router, .d_weight = MATRIX(E, H)};
    moe_layer_grads grads = {sizeof grads, .router = &d_router, .d_y = MATRIX(T, H),
                             .d_x = MATRIX(T, H)};

    /* With `measure` set, calls only say how much memory they need. */
    moe_sizes sizes = {0};
    moe_context context = {sizeof context, .device = device, .measure = &sizes};
    must(moe_layer_forward(&context, &layer));
    must(moe_layer_backward(&context, &layer, &grads));
    must(moe_memory_allocate(device, sizes.workspace, &context.workspace.memory));
    must(moe_memory_allocate(device, sizes.saved, &layer.saved.memory));
    context.workspace.bytes = sizes.workspace;
    layer.saved.bytes = sizes.saved;
    context.measure = NULL;

    must(moe_layer_forward(&context, &layer));
    must(moe_layer_backward(&context, &layer, &grads));
    float y;
    float d_x;
    must(moe_memory_download(device, NULL, &y, layer.y.memory, 0, sizeof y));
    must(moe_memory_download(device, NULL, &d_x, grads.d_x.memory, 0, sizeof d_x));
    printf("y[0][0] = %.3f, d_x[0][0] = %.3f\n", y, d_x);
    moe_device_close(device);
    return 0;
}
