/* What FP8 arithmetic makes of each MXFP4 weight. Token t activates unit t alone, so its output is
 * one column of the down weight, times a power of two. Where the device has no FP8 arithmetic, that
 * is the weight as it was given. */
#include "cases.h"

#include <math.h>
#include <string.h>

enum { HIDDEN = 224, WIDTH = 192, GROUP = 32, BLOCK_OUT = 64, BLOCK_IN = 128, NAN_SCALE = 255 };

typedef struct weights_case {
    case_head head;
    layout scales;
} weights_case;

static const weights_case cases[] = {{{"fp8-arithmetic/mxfp4-weights", BF16, NORMAL}, ROWS},
                                     {{"fp8-arithmetic/mxfp4-spread", BF16, NORMAL}, SPREAD}};

static void note_kernel(void *user, const char *step, const char *kernel)
{
    (void)step;
    *(bool *)user |= strstr(kernel, "fp8") != NULL;
}

/* Every gate is four times the input's sum, and up is the input. */
static void set_gate_up(const moe_projection *host)
{
    for (int line = 0; line < 2 * WIDTH; line++) {
        const int unit = line - WIDTH;
        memset(byte_at(host->weight, line, 0), unit < 0 ? 0x66 : 0, HIDDEN / 2);
        if (unit >= 0)
            *byte_at(host->weight, line, unit / 2) = (uint8_t)(2 << unit % 2 * 4);
        for (int group = 0; group < HIDDEN / GROUP; group++)
            *byte_at(host->scales, line, group) = 127;
    }
}

/* A block's scales span 40 binades. Some groups are zeros, of either sign, with a far larger scale;
 * so is the whole of the last block. Two scales are NaN, of which one has only zeros. */
static void set_down(check *c, const moe_projection *host)
{
    for (int line = 0; line < HIDDEN; line++) {
        for (int group = 0; group < WIDTH / GROUP; group++) {
            const int block = line / BLOCK_OUT * 2 + group * GROUP / BLOCK_IN;
            const bool is_zero = block == 7 || (line + group) % 11 == 0;
            if (is_zero)
                memset(byte_at(host->weight, line, group * GROUP / 2), 0x80, GROUP / 2);
            *byte_at(host->scales, line, group) =
                (uint8_t)(is_zero ? 240 : 110 + 5 * block - draw_below(c, 40));
        }
    }
    *byte_at(host->scales, 5, 1) = *byte_at(host->scales, 72, 5) = NAN_SCALE;
}

static double code_at(const moe_projection *host, int line, int column)
{
    return ref_code_value(MOE_E2M1,
                          *byte_at(host->weight, line, column / 2) >> column % 2 * 4 & 15);
}

static double scale_at(const moe_projection *host, int line, int column)
{
    return ref_code_value(MOE_E8M0, *byte_at(host->scales, line, column / GROUP));
}

/* Fills in the outputs of the block that starts at this line and column. */
static void want_block(const moe_projection *host, int top, int left, bool in_fp8, ref_matrix want)
{
    double largest = 0x1p-120;
    for (int line = top; line < top + BLOCK_OUT && line < HIDDEN; line++)
        for (int column = left; column < left + BLOCK_IN && column < WIDTH; column++)
            if (code_at(host, line, column) != 0)
                largest = fmax(largest, scale_at(host, line, column));
    const double unit = largest / 64;
    for (int line = top; line < top + BLOCK_OUT && line < HIDDEN; line++) {
        bool has_nan = false;
        for (int column = 0; column < WIDTH; column += GROUP)
            has_nan |= isnan(scale_at(host, line, column)) != 0;
        for (int column = left; column < left + BLOCK_IN && column < WIDTH; column++) {
            const double given = code_at(host, line, column) * scale_at(host, line, column);
            const double value = in_fp8 ? ref_round(MOE_E4M3, given / unit) * unit : given;
            ref_put(want, column, line, has_nan ? NAN : 32 * 8 * value);
        }
    }
}

static void run(check *c, const void *data)
{
    const weights_case *row = data;
    const parameter_options options = {row->scales, .format = MOE_FORMAT_MXFP4};
    moe_projection gate_up = {.size = sizeof gate_up}, down = gate_up;
    moe_projection host_gate_up = {0}, host_down = {0};
    draw_quantised(c, "gate_up", options, dims3(1, 2 * (int64_t)WIDTH, HIDDEN), 1, &gate_up,
                   &host_gate_up);
    draw_quantised(c, "down", options, dims3(1, HIDDEN, WIDTH), 1, &down, &host_down);
    set_gate_up(&host_gate_up);
    set_down(c, &host_down);

    const operand x = input(c, "x", c->dtype, dims2(WIDTH, HIDDEN), ROWS);
    const operand ids = input(c, "ids", MOE_I32, dims2(WIDTH, 1), ROWS);
    const operand weights = input(c, "weights", MOE_F32, dims2(WIDTH, 1), ROWS);
    const operand y = output(c, "y", c->dtype, dims2(WIDTH, HIDDEN), ROWS);
    fill_with(x.host, 0);
    for (int64_t token = 0; token < WIDTH; token++)
        ref_set(&x.host, token * (x.host.stride[0] + 1), 8);
    fill_with(ids.host, 0);
    fill_with(weights.host, 1);

    bool in_fp8 = false;
    c->context.flags = MOE_ALLOW_FP8 | MOE_BATCH_INVARIANT; /* at any size, that is */
    c->context.trace = note_kernel;
    c->context.trace_user = &in_fp8;
    const moe_mlp stack = {.size = sizeof stack, .gate_up = &gate_up, .down = &down};
    const moe_experts_args args = {.size = sizeof args,
                                   .experts = &stack,
                                   .x = x.device,
                                   .ids = ids.device,
                                   .weights = weights.device,
                                   .y = y.device};
    RUN(c, moe_experts_forward(&c->context, &args));
    c->context.trace = NULL;
    c->context.trace_user = NULL;
    const ref_matrix want = ref_zeros(WIDTH, HIDDEN);
    for (int top = 0; top < HIDDEN; top += BLOCK_OUT)
        for (int left = 0; left < WIDTH; left += BLOCK_IN)
            want_block(&host_down, top, left, in_fp8, want);
    expect_exact(c, y, want, 0);
}

const case_table fp8_weight_cases = CASE_TABLE("quantised", run, cases);
