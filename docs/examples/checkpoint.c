/* Runs the first MoE layer of a Granite checkpoint, with its bf16 experts and then with the same
 * experts quantised to 8 bits, on whichever device MOE_BACKEND names.
 *
 * usage: checkpoint model.safetensors TOP_K       TOP_K is the config's num_experts_per_tok */
#include <math.h>
#include <moe/moe.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LAYER "model.layers.0.block_sparse_moe."
enum { TOKENS = 4, GROUP = 32 };
static moe_device *device;

static void require(int condition, const char *problem, const char *detail)
{
    if (!condition) {
        fprintf(stderr, "%s%s\n", problem, detail);
        exit(1);
    }
}

static void must(moe_status status)
{
    require(status == MOE_OK, "", moe_error_get());
}

/* Most memory, here and on the device, is simply kept until the program ends. */
static void *allocate(int64_t bytes)
{
    void *memory = calloc((size_t)bytes + 1, 1);
    require(memory != NULL, "out of memory", "");
    return memory;
}

static float from_bf16(uint16_t half)
{
    const uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* ---- A safetensors file: the length of a JSON header, that header, and the tensors' bytes ---- */

static FILE *file;
static char *header;
static uint64_t header_bytes;

static void open_checkpoint(const char *path)
{
    file = fopen(path, "rb");
    require(file != NULL, "cannot open ", path);
    require(fread(&header_bytes, 8, 1, file) == 1 && header_bytes < 100000000,
            "not a safetensors file: ", path);
    header = allocate((int64_t)header_bytes);
    require(fread(header, header_bytes, 1, file) == 1, "cut short: ", path);
}

/* What follows the first "key" from `text` on, past its colon and any bracket or quote. */
static char *value_of(char *text, const char *key)
{
    char quoted[128];
    snprintf(quoted, sizeof quoted, "\"%s\"", key);
    char *found = strstr(text, quoted);
    require(found != NULL, "the file lacks ", key);
    found += strlen(quoted);
    return found + strspn(found, ": [\"");
}

/* A bf16 matrix or stack of matrices, in the host's memory. */
static moe_tensor read_tensor(const char *name)
{
    char *entry = value_of(header, name);
    require(strncmp(value_of(entry, "dtype"), "BF16", 4) == 0, "expected bf16 for ", name);
    char *next = value_of(entry, "shape");
    int64_t shape[3] = {0};
    for (int i = 0; i < 3 && *next != ']'; i++)
        shape[i] = strtoll(next + (*next == ','), &next, 10);
    moe_tensor tensor = shape[2] ? moe_tensor_3d(NULL, MOE_BF16, shape[0], shape[1], shape[2])
                                 : moe_tensor_2d(NULL, MOE_BF16, shape[0], shape[1]);
    const int64_t bytes = moe_tensor_bytes(&tensor);
    const long start = 8 + (long)header_bytes + strtol(value_of(entry, "data_offsets"), NULL, 10);
    require(bytes > 0, "expected two or three dimensions for ", name);
    tensor.memory = allocate(bytes);
    require(fseek(file, start, SEEK_SET) == 0 && fread(tensor.memory, (size_t)bytes, 1, file) == 1,
            "the file ends within ", name);
    return tensor;
}

/* ---- The layer ------------------------------------------------------------------------------- */

/* The same tensor on the device. With null memory there is nothing to upload. */
static moe_tensor to_device(moe_tensor tensor)
{
    must(moe_tensor_allocate(device, NULL, &tensor, tensor.memory));
    return tensor;
}

static moe_projection plain(moe_tensor weight)
{
    return (moe_projection){sizeof(moe_projection), .weight = to_device(weight)};
}

/* Each group of inputs becomes signed bytes, and a scale that takes its largest to 127. */
static moe_projection quantised(moe_tensor weight)
{
    const int64_t *shape = weight.shape;
    const int64_t groups = shape[0] * shape[1] * shape[2] / GROUP;
    require(shape[2] % GROUP == 0, "expected widths that are whole groups", "");
    int8_t *codes = allocate(groups * GROUP);
    float *scales = allocate(groups * (int64_t)sizeof(float));
    for (int64_t g = 0; g < groups; g++) {
        const uint16_t *values = (const uint16_t *)weight.memory + g * GROUP;
        for (int i = 0; i < GROUP; i++) {
            const float needed = fabsf(from_bf16(values[i])) / 127;
            scales[g] = needed > scales[g] ? needed : scales[g];
        }
        for (int i = 0; i < GROUP && scales[g] > 0; i++)
            codes[g * GROUP + i] = (int8_t)lrintf(from_bf16(values[i]) / scales[g]);
    }
    const moe_projection projection = {
        sizeof(moe_projection), .format = MOE_FORMAT_INT8, .block_in = GROUP,
        .weight = to_device(moe_tensor_3d(codes, MOE_U8, shape[0], shape[1], shape[2])),
        .scales = to_device(moe_tensor_3d(scales, MOE_F32, shape[0], shape[1], shape[2] / GROUP))};
    free(codes);
    free(scales);
    return projection;
}

/* Prints each token's first outputs. Inference needs no `saved` buffer. */
static void run(const char *label, moe_layer_args layer, moe_projection gate_up,
                moe_projection down)
{
    const moe_mlp experts = {sizeof experts, .gate_up = &gate_up, .down = &down};
    layer.experts = &experts;
    moe_sizes sizes = {0};
    moe_context context = {sizeof context, .device = device, .measure = &sizes};
    must(moe_layer_forward(&context, &layer));
    must(moe_memory_allocate(device, sizes.workspace, &context.workspace.memory));
    context.workspace.bytes = sizes.workspace;
    context.measure = NULL;
    must(moe_layer_forward(&context, &layer));

    for (int64_t token = 0; token < TOKENS; token++) {
        uint16_t y[6];
        must(moe_memory_download(device, NULL, y, layer.y.memory, 2 * token * layer.y.stride[0],
                                 sizeof y));
        printf("%s, token %d:", label, (int)token);
        for (size_t i = 0; i < sizeof y / sizeof *y; i++)
            printf(" % .3e", from_bf16(y[i]));
        printf("\n");
    }
    moe_memory_free(device, context.workspace.memory);
}

int main(int argc, char **argv)
{
    require(argc == 3, "usage: checkpoint model.safetensors TOP_K", "");
    open_checkpoint(argv[1]);
    must(moe_device_open(NULL, NULL, &device));
    const moe_tensor gate_up = read_tensor(LAYER "input_linear.weight"); /* [E,2I,H] */
    const moe_tensor down = read_tensor(LAYER "output_linear.weight");   /* [E,H,I] */
    const moe_projection router = plain(read_tensor(LAYER "router.layer.weight"));

    /* The first few embeddings stand in for hidden states. */
    moe_tensor x = read_tensor("model.embed_tokens.weight");
    require(x.shape[0] >= TOKENS, "too few embeddings", "");
    x.shape[0] = TOKENS;
    const moe_routing routing = {sizeof routing, .top_k = (int32_t)strtol(argv[2], NULL, 10)};
    const moe_layer_args layer = {
        sizeof layer, .router = &router, .routing = &routing, .x = to_device(x),
        .y = to_device(moe_tensor_2d(NULL, MOE_BF16, TOKENS, x.shape[1]))};
    run("bf16", layer, plain(gate_up), plain(down));
    run("int8", layer, quantised(gate_up), quantised(down));
    moe_device_close(device);
    return 0;
}
