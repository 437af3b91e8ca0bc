/* Operands whose elements lie more than 2^31 apart. The "far" ones are a few small pieces of an
 * allocation that is otherwise never touched, so they fit wherever memory is mapped lazily. */
#include "block.h"
#include "cases.h"

#include <string.h>

/* Copies a packed operand's entries to or from a view of the same shape with a huge first stride.
 */
static void copy_entries(check *c, operand packed, moe_tensor far, bool to_far)
{
    const int64_t size = ref_element_bytes(far.dtype);
    const int64_t bytes = packed.host.stride[0] * size;
    for (int64_t i = 0; i < far.shape[0]; i++) {
        char *host = (char *)packed.host.memory + packed.host.offset + i * bytes;
        const int64_t offset = far.offset + i * far.stride[0] * size;
        check_status(c, "a copy",
                     to_far
                         ? moe_memory_upload(c->device, NULL, far.memory, offset, host, bytes)
                         : moe_memory_download(c->device, NULL, host, far.memory, offset, bytes));
    }
}

/* A far view of an operand with three entries, holding its values. */
static moe_tensor spread_out(check *c, operand packed)
{
    moe_tensor far = packed.device;
    far.stride[0] = ((int64_t)1 << 30) + 4096;
    far.offset = 0;
    far.memory =
        block_bare(c, (2 * far.stride[0] + packed.host.stride[0]) * ref_element_bytes(far.dtype));
    copy_entries(c, packed, far, true);
    return far;
}

/* An operand that only stands for a far one, and so is not itself compared with the device. */
static operand mirror(check *c, const char *name, extent shape)
{
    const int64_t count = shape.size[0] * shape.size[1] * (shape.rank == 3 ? shape.size[2] : 1);
    void *memory = ref_allocate(count * ref_element_bytes(c->dtype));
    const moe_tensor t =
        shape.rank == 3
            ? moe_tensor_3d(memory, c->dtype, shape.size[0], shape.size[1], shape.size[2])
            : moe_tensor_2d(memory, c->dtype, shape.size[0], shape.size[1]);
    draw_between(c, t, -1, 1, 1. / 8);
    return (operand){name, t, t};
}

static built_plan one_row_each(check *c)
{
    const operand ids = input_of(c, "ids", MOE_I32, dims2(3, 1), ROWS, (const double[]){2, 0, 1});
    return plan_both_sides(c, ids, 3, (plan_options){0});
}

static void far_rows(check *c)
{
    const extent shape = dims2(3, 8192);
    const built_plan plan = one_row_each(c);
    const operand x = mirror(c, "x", shape);
    const operand y = mirror(c, "y", shape);
    const moe_dispatch_args dispatch = {sizeof dispatch, &plan.device, spread_out(c, x),
                                        spread_out(c, y)};
    const moe_combine_args combine = {.size = sizeof combine,
                                      .rows = dispatch.rows,
                                      .index = plan.device.slot_to_row,
                                      .y = spread_out(c, y)};
    RUN(c, moe_dispatch_forward(&c->context, &dispatch));
    RUN(c, moe_combine_forward(&c->context, &combine));
    copy_entries(c, y, combine.y, false);
    expect_exact(c, y, ref_load(x.host), 0);

    /* The same buffers carry a new gradient the other way. */
    const operand d_y = mirror(c, "d_y", shape);
    const operand d_x = mirror(c, "d_x", shape);
    const moe_combine_args unread = {
        .size = sizeof unread, .rows = dispatch.x, .index = combine.index};
    const moe_combine_grads spread = {sizeof spread, combine.y, dispatch.rows};
    const moe_dispatch_grads gathered = {sizeof gathered, dispatch.rows, dispatch.x};
    copy_entries(c, d_y, combine.y, true);
    RUN(c, moe_combine_backward(&c->context, &unread, &spread));
    RUN(c, moe_dispatch_backward(&c->context, &dispatch, &gathered));
    copy_entries(c, d_x, dispatch.x, false);
    expect_exact(c, d_x, ref_load(d_y.host), 0);
}

static void far_gemm(check *c)
{
    enum { WIDTH = 256 };
    const built_plan plan = one_row_each(c);
    const operand weight = mirror(c, "weight", dims3(3, WIDTH, WIDTH));
    const operand d_weight = mirror(c, "d_weight", dims3(3, WIDTH, WIDTH));
    const operand in = mirror(c, "in", dims2(3, WIDTH));
    const operand out = mirror(c, "out", dims2(3, WIDTH));
    const moe_projection matrices = {sizeof matrices, spread_out(c, weight)};
    const moe_gemm_args args = {.size = sizeof args,
                                .plan = &plan.device,
                                .projection = &matrices,
                                .in_at = MOE_AT_TOKEN,
                                .in = spread_out(c, in),
                                .out = spread_out(c, out)};
    RUN(c, moe_gemm_forward(&c->context, &args));
    copy_entries(c, out, args.out, false);

    /* The output stands in for its own gradient. */
    const moe_projection_grads parameters = {.size = sizeof parameters,
                                             .d_weight = spread_out(c, d_weight)};
    const moe_gemm_grads grads = {sizeof grads, &parameters, args.out};
    RUN(c, moe_gemm_backward(&c->context, &args, &grads));
    copy_entries(c, d_weight, parameters.d_weight, false);
    const ref_gemm_result want = ref_gemm(&(ref_gemm_args){.plan = &plan.want,
                                                           .projection = {weight.host},
                                                           .in_at = MOE_AT_TOKEN,
                                                           .in = ref_load(in.host),
                                                           .d_out = ref_load(out.host)});
    expect_close(c, out.name, out.host, want.out, BY_ROW);
    expect_close(c, d_weight.name, d_weight.host, want.grads.d_weight, BY_ROW);
}

/* Copies a packed operand to or from a dense tensor, from its entry `first` on. */
static void copy_at(check *c, operand packed, moe_tensor dense, int64_t first, bool to_dense)
{
    const moe_tensor place = ref_slice(dense, 0, first, 1, 1);
    packed.host.stride[0] *= packed.host.shape[0]; /* all of it, as one entry */
    copy_entries(c, packed, place, to_dense);
}

static moe_tensor bare_matrix(check *c, int64_t rows, int64_t columns)
{
    return moe_tensor_2d(block_bare(c, rows * columns * ref_element_bytes(c->dtype)), c->dtype,
                         rows, columns);
}

/* The tokens repeat a period that divides their count and no power of two. */
static void expect_periodic(check *c, moe_tensor got, operand period)
{
    const operand part = mirror(c, period.name, dims2(period.host.shape[0], got.shape[1]));
    const size_t bytes = (size_t)(part.host.shape[0] * got.shape[1] * ref_element_bytes(c->dtype));
    c->comparisons++;
    for (int64_t t = 0; t < got.shape[0] && !c->failed; t += part.host.shape[0]) {
        copy_at(c, part, got, t, false);
        if (memcmp(part.host.memory, period.host.memory, bytes) != 0)
            check_fail(c, "%s did not come back, from token %lld on", period.name, (long long)t);
    }
}

/* No value is -0, which a sum would turn into +0. */
static void fill_periodic(check *c, moe_tensor tensor, operand period)
{
    draw_between(c, period.host, 0, 4, 1. / 8);
    for (int64_t t = 0; t < tensor.shape[0]; t += period.host.shape[0])
        copy_at(c, period, tensor, t, true);
}

/* Eight copies of each token, weighted by an eighth, are that token again. */
static void many_rows(check *c)
{
    enum { TOKENS = 32769, PERIOD = 99, HIDDEN = 8192, TOP_K = 8 };
    const operand ids = input(c, "ids", MOE_I32, dims2(TOKENS, TOP_K), ROWS);
    const operand weights = input(c, "weights", MOE_F32, dims2(TOKENS, TOP_K), ROWS);
    draw_ids(c, ids.host, TOP_K, UNIFORM);
    fill_with(weights.host, 0.125);
    const built_plan plan = plan_both_sides(c, ids, TOP_K, (plan_options){0});
    const moe_dispatch_args dispatch = {sizeof dispatch, &plan.device,
                                        bare_matrix(c, TOKENS, HIDDEN),
                                        bare_matrix(c, (int64_t)TOKENS * TOP_K, HIDDEN)};
    const moe_combine_args combine = {.size = sizeof combine,
                                      .distinct = true,
                                      .rows = dispatch.rows,
                                      .index = plan.device.slot_to_row,
                                      .weights = weights.device,
                                      .y = bare_matrix(c, TOKENS, HIDDEN)};
    const operand x = mirror(c, "x", dims2(PERIOD, HIDDEN));
    fill_periodic(c, dispatch.x, x);
    RUN(c, moe_dispatch_forward(&c->context, &dispatch));
    RUN(c, moe_combine_forward(&c->context, &combine));
    expect_periodic(c, combine.y, x);

    const operand d_y = mirror(c, "d_y", dims2(PERIOD, HIDDEN));
    const moe_combine_grads spread = {sizeof spread, combine.y, dispatch.rows};
    const moe_dispatch_grads gathered = {sizeof gathered, dispatch.rows, dispatch.x};
    moe_combine_args unread = combine;
    unread.rows = bare_matrix(c, (int64_t)TOKENS * TOP_K, HIDDEN);
    fill_periodic(c, combine.y, d_y);
    RUN(c, moe_combine_backward(&c->context, &unread, &spread));
    RUN(c, moe_dispatch_backward(&c->context, &dispatch, &gathered));
    expect_periodic(c, dispatch.x, d_y);
}

static moe_tensor bare_stack(check *c, int64_t experts, int64_t width)
{
    return moe_tensor_3d(bare_matrix(c, experts * width, width).memory, c->dtype, experts, width,
                         width);
}

/* One token goes to the last expert, whose weights start at element 2^31. */
static void many_weights(check *c)
{
    enum { LAST = 128, WIDTH = 4096 };
    const operand ids = input_of(c, "ids", MOE_I32, dims2(1, 1), ROWS, VALUES(LAST));
    const built_plan plan = plan_both_sides(c, ids, LAST + 1, (plan_options){0});
    const operand weight = mirror(c, "weight", dims3(1, WIDTH, WIDTH));
    const operand d_weight = mirror(c, "d_weight", dims3(1, WIDTH, WIDTH));
    const operand in = tokens_new(c, 1, WIDTH);
    const operand out = output(c, "out", c->dtype, dims2(1, WIDTH), ROWS);
    const moe_projection matrices = {sizeof matrices, bare_stack(c, LAST + 1, WIDTH)};
    const moe_gemm_args args = {.size = sizeof args,
                                .plan = &plan.device,
                                .projection = &matrices,
                                .in_at = MOE_AT_TOKEN,
                                .in = in.device,
                                .out = out.device};
    copy_at(c, weight, matrices.weight, LAST, true);
    RUN(c, moe_gemm_forward(&c->context, &args));

    const moe_projection_grads parameters = {.size = sizeof parameters,
                                             .d_weight = bare_stack(c, LAST + 1, WIDTH)};
    const moe_gemm_grads grads = {sizeof grads, &parameters, args.out};
    copy_at(c, d_weight, parameters.d_weight, LAST - 1, true);
    RUN(c, moe_gemm_backward(&c->context, &args, &grads));
    const ref_plan alone = ref_plan_dense(1);
    const ref_gemm_result want = ref_gemm(&(ref_gemm_args){.plan = &alone,
                                                           .projection = {weight.host},
                                                           .in = ref_load(in.host),
                                                           .d_out = ref_load(out.host)});
    expect_close(c, out.name, out.host, want.out, BY_ROW);
    copy_at(c, d_weight, parameters.d_weight, LAST, false);
    expect_close(c, d_weight.name, d_weight.host, want.grads.d_weight, BY_ROW);
    copy_at(c, d_weight, parameters.d_weight, LAST - 1, false);
    expect_exact(c, d_weight, (ref_matrix){0}, 0);
}

static const single_case cases[] = {
    {{"far-rows", BF16, LARGE, PACKED}, far_rows},
    {{"far-gemm", BF16, LARGE, PACKED}, far_gemm},
    {{"rows", BF16, LARGE, PACKED}, many_rows},
    {{"weights", BF16, LARGE, PACKED}, many_weights},
};

const case_table huge_cases = CASE_TABLE("huge", single_run, cases);
