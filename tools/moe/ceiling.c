/* What the device reaches on the easiest work, to set a result against. */
#include "bench.h"

/* Sizes double until a call takes this long, so that a slow device is not kept for minutes. */
static const double long_enough = 0.02;

typedef struct square_case {
    case_head head;
    int64_t size;
} square_case;

static void dense_gemm(check *c, const void *row)
{
    enum { CHECKED_ROWS = 2 };
    const int64_t size = ((const square_case *)row)->size;
    const projection p =
        projection_new(c, "dense", (parameter_options){0}, dims2(size, size), 1, 0);
    const operand in = tokens_new(c, size, size);
    const operand out = output(c, "out", c->dtype, dims2(size, size), ROWS);
    const moe_gemm_args args = {
        .size = sizeof args, .projection = &p.call, .in = in.device, .out = out.device};
    RUN(c, moe_gemm_forward(&c->context, &args));
    const ref_projection view = projection_view(&p);
    expect_close(c, out.name, first_rows(out.host, CHECKED_ROWS),
                 ref_project(&view, 0, load_tokens(in.host, CHECKED_ROWS, false)), BY_ROW);
}

static void copy_rows(check *c, const void *row)
{
    const int64_t size = ((const square_case *)row)->size;
    const ref_plan identity = ref_plan_dense(size);
    const moe_plan plan = plan_input(c, &identity);
    const operand x = tokens_new(c, size, size);
    const operand rows = output(c, "rows", c->dtype, dims2(size, size), ROWS);
    const moe_dispatch_args args = {sizeof args, &plan, x.device, rows.device};
    RUN(c, moe_dispatch_forward(&c->context, &args));
    expect_same_bits(c, rows.name, ref_select(rows.host, size - 1), ref_select(x.host, size - 1));
}

/* Returns the seconds of the last size, or zero after a failure. */
static double grow(conditions under, void (*run)(check *c, const void *row), square_case *row,
                   int64_t largest, ceilings *out)
{
    static measurement m;
    for (;; row->size *= 2) {
        if (!measure_case(under, run, row, &m))
            return 0;
        if (row->size >= largest || m.direction[0].seconds > long_enough) {
            out->was_busy |= m.was_busy;
            return m.direction[0].seconds;
        }
    }
}

bool measure_ceilings(conditions under, bool with_flops, ceilings *out)
{
    square_case gemm = {{"dense GEMM", .placement = PACKED}, 128};
    square_case copy = {{"copy", .placement = PACKED}, 512};
    const double gemm_seconds = with_flops ? grow(under, dense_gemm, &gemm, 4096, out) : 1;
    under.dtype = MOE_F32;
    const double copy_seconds = grow(under, copy_rows, &copy, 8192, out);
    if (gemm_seconds == 0 || copy_seconds == 0)
        return false;
    out->flops = with_flops ? 2 * (double)(gemm.size * gemm.size * gemm.size) / gemm_seconds : 0;
    out->bytes = 2 * sizeof(float) * (double)(copy.size * copy.size) / copy_seconds;
    return true;
}
