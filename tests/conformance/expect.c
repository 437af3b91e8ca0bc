/* Comparing results with the oracle's. */
#include "harness.h"

#include <math.h>

double accuracy_bound(moe_dtype dtype)
{
    return dtype == MOE_F64 ? 1e-12 : dtype == MOE_F32 ? 1e-5 : dtype == MOE_F16 ? 2e-3 : 1e-2;
}

typedef struct row_norms {
    double error;
    double size;    /* of the reference */
    double divisor; /* zero if nothing contributed, and then the row must be exact zeros */
    int64_t worst_column;
} row_norms;

static double wanted(ref_matrix want, int64_t row, int64_t column)
{
    return row < want.rows ? ref_at(want, row, column) : 0;
}

static row_norms norms_of(ref_matrix got, ref_matrix want, int64_t row, double allowance)
{
    row_norms sums = {0};
    double worst = 0;
    for (int64_t i = 0; i < got.columns; i++) {
        const double value = wanted(want, row, i);
        const double difference = fabs(ref_at(got, row, i) - value) - allowance;
        const double gap = isnan(difference) ? INFINITY : difference > 0 ? difference : 0;
        sums.error += gap * gap;
        sums.size += value * value;
        sums.divisor += row < want.rows ? want.square[row * want.columns + i] : 0;
        if (gap > worst) {
            worst = gap;
            sums.worst_column = i;
        }
    }
    return (row_norms){sqrt(sums.error), sqrt(sums.size), sqrt(fmax(sums.size, sums.divisor)),
                       sums.worst_column};
}

static double relative(double error, double divisor, double floor)
{
    return error == 0 ? 0 : divisor == 0 ? INFINITY : error / fmax(divisor, floor);
}

static double norm_of(ref_matrix m)
{
    double sum = 0;
    for (int64_t i = 0; i < m.rows * m.columns; i++)
        sum += m.square[i];
    return sqrt(sum);
}

static void compare_rows(check *c, const char *name, ref_matrix got, ref_matrix want, measure over,
                         double bound)
{
    const double allowance = c->dtype == MOE_F16 ? 0x1p-24 : 0;
    row_norms *rows = ref_allocate(got.rows * (int64_t)sizeof(row_norms));
    double floor = 0;
    for (int64_t r = 0; r < got.rows; r++) {
        rows[r] = norms_of(got, want, r, allowance);
        if (over == BY_TOKEN && r < want.rows)
            floor += rows[r].divisor * rows[r].divisor / (double)want.rows;
    }
    floor = sqrt(floor);

    double worst = 0;
    int64_t worst_row = 0;
    int64_t bad_rows = 0;
    bool rejects_zeros = false;
    for (int64_t r = 0; r < got.rows; r++) {
        const double error = relative(rows[r].error, rows[r].divisor, floor);
        const double zeros_error = rows[r].size - allowance * sqrt((double)got.columns);
        rejects_zeros |= zeros_error > bound * fmax(rows[r].divisor, floor);
        bad_rows += !(error <= bound);
        if (!(error <= worst) && !isinf(worst)) {
            worst = isnan(error) ? INFINITY : error;
            worst_row = r;
        }
    }
    c->worst = fmax(c->worst, worst / bound);
    if (c->observer)
        c->observer->result(c->observer->user, name, worst, bound, norm_of(got));
    if (bad_rows) {
        const int64_t column = rows[worst_row].worst_column;
        check_fail(
            c,
            "%s row %lld has error %.3g > %.3g (column %lld is %g, not %g); %lld of %lld rows fail",
            name, (long long)worst_row, worst, bound, (long long)column,
            ref_at(got, worst_row, column), wanted(want, worst_row, column), (long long)bad_rows,
            (long long)got.rows);
    } else if (!rejects_zeros && !c->zeros_allowed && !c->drawn) {
        check_fail(c, "%s would pass as all zeros, so the case shows nothing", name);
    }
}

void expect_within(check *c, const char *name, moe_tensor got, ref_matrix want, measure over,
                   double bound)
{
    const int64_t mark = ref_mark();
    const ref_matrix loaded = ref_load(got);
    c->comparisons++;
    if (loaded.columns != want.columns || loaded.rows < want.rows)
        check_fail(c, "%s has another shape than its reference", name);
    else
        compare_rows(c, name, loaded, want, over, c->narrow ? 2 * bound : bound);
    ref_release(mark);
}

void expect_close(check *c, const char *name, moe_tensor got, ref_matrix want, measure over)
{
    expect_within(c, name, got, want, over,
                  fmax(accuracy_bound(c->dtype), accuracy_bound(got.dtype)));
}

void expect_near(check *c, const char *name, moe_tensor got, ref_matrix want, double tolerance,
                 double rest)
{
    const int64_t mark = ref_mark();
    const ref_matrix m = ref_load(got);
    int64_t bad = 0;
    int64_t first = 0;
    double first_wanted = 0;
    for (int64_t i = 0; i < m.rows * m.columns; i++) {
        const double value = i < want.rows * want.columns ? want.value[i] : rest;
        const bool agree = isnan(value) ? isnan(m.value[i])
                                        : m.value[i] == value ||
                                              (value != 0 && fabs(m.value[i] - value) <= tolerance);
        if (!agree && bad++ == 0) {
            first = i;
            first_wanted = value;
        }
    }
    c->comparisons++;
    if (bad)
        check_fail(c, "%s row %lld, column %lld is %.9g, not %.9g; %lld elements differ", name,
                   (long long)(first / m.columns), (long long)(first % m.columns), m.value[first],
                   first_wanted, (long long)bad);
    ref_release(mark);
}

void expect_exact(check *c, operand got, ref_matrix want, double rest)
{
    expect_near(c, got.name, got.host, want, 0, rest);
}

void expect_values(check *c, operand got, const double *values, double tolerance)
{
    ref_matrix want = ref_load(got.host);
    want.value = (double *)values;
    expect_near(c, got.name, got.host, want, tolerance, 0);
}

void expect_same_bits(check *c, const char *name, moe_tensor got, moe_tensor want)
{
    const int64_t mark = ref_mark();
    const ref_matrix a = ref_load(got);
    const ref_matrix b = ref_load(want);
    c->comparisons++;
    for (int64_t i = 0; i < a.rows * a.columns; i++)
        if (!(a.value[i] == b.value[i] && signbit(a.value[i]) == signbit(b.value[i]))) {
            check_fail(c, "%s row %lld, column %lld is %.9g, not the same bits as %.9g", name,
                       (long long)(i / a.columns), (long long)(i % a.columns), a.value[i],
                       b.value[i]);
            break;
        }
    ref_release(mark);
}
