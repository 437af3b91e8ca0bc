/* Operands whose elements lie more than 2^31 apart. Each is a few small pieces of one allocation
 * that is otherwise never touched, so the cases are quick wherever memory is mapped lazily. */
#include "block.h"
#include "cases.h"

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

static const single_case cases[] = {
    {{"rows", BF16, LARGE, PACKED}, far_rows},
    {{"gemm", BF16, LARGE, PACKED}, far_gemm},
};

const case_table huge_cases = CASE_TABLE("huge", single_run, cases);
