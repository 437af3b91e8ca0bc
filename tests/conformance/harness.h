/* What the conformance cases are written with: guarded operands, calls and comparisons. */
#ifndef MOE_TESTS_HARNESS_H
#define MOE_TESTS_HARNESS_H

#include "suite.h"
#include "tests/reference/reference.h"

#include <setjmp.h>

/* ---- Cases ----------------------------------------------------------------------------------- */

enum {
    F32 = 1 << MOE_F32,
    F64 = 1 << MOE_F64,
    F16 = 1 << MOE_F16,
    BF16 = 1 << MOE_BF16,
    HALVES = F16 | BF16,
    COMMON = F32 | HALVES,
    ALL = F64 | COMMON
};

/* How a case's operands lie in their buffers. */
typedef enum placement {
    ALIGNED, /* offsets and padded strides in multiples of 16 bytes, which matrix tiers take */
    ODD,     /* one element into the buffer, with odd padding */
    PACKED,  /* no padding, as a framework's own tensors */
    SHIFTED  /* the same, but one element in: a matrix tier accepts it, and then does not fit */
} placement;

/* The first member of every row of a table. The row runs once for each of its types. */
typedef struct case_head {
    const char *name;
    unsigned types;
    suite_size size;
    placement placement;
    bool dense; /* inputs are normal with all their bits in use, and not from a few values */
} case_head;

typedef struct check check;

typedef struct case_table {
    const char *operation;
    void (*run)(check *c, const void *row);
    const void *rows;
    size_t row_bytes;
    size_t count;
} case_table;

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CASE_TABLE(operation, run, rows)                                                           \
    {                                                                                              \
        operation, run, rows, sizeof((rows)[0]), COUNT(rows)                                       \
    }

/* Lets a benchmark go on repeating each call once it has been run and its results fetched. */
typedef struct check_observer {
    bool (*repeat)(void *user, check *c, bool backward);
    void (*result)(void *user, const char *name, double error, double bound, double norm);
    void (*load)(void *user, ref_matrix counts);
    void *user;
} check_observer;

/* One case in one type, as it runs. */
struct check {
    char name[128];
    moe_device *device;
    const check_observer *observer; /* optional */
    moe_dtype dtype;
    unsigned lacking; /* the types that the device may refuse */
    placement placement;
    bool dense;
    moe_context context;
    moe_sizes sizes;    /* of the last call */
    const char *stage;  /* said in failures, where a case makes one call in several ways */
    bool narrow;        /* the bounds double: see check_width */
    bool zeros_allowed; /* a result may rightly be all zeros */
    bool drawn;         /* so may any result of a random case */
    bool is_unfused;    /* the device was opened with MOE_FUSE_NOTHING */
    bool may_decline;   /* MOE_ERROR_UNSUPPORTED skips the case */
    bool unrepeatable;  /* the results are unspecified */
    bool failed;
    bool skipped;
    int comparisons;
    double worst; /* the largest error, as a share of its bound */
    uint64_t seed;
    struct block *blocks;
    int pass;
    jmp_buf exit;
};

/* Runs one row in the type and on the device that `c` names, and frees all that it made. */
void check_case(check *c, void (*run)(check *c, const void *row), const void *row);
void check_fail(check *c, const char *format, ...) __attribute__((format(printf, 2, 3)));
_Noreturn void check_stop(check *c);
void check_status(check *c, const char *call, moe_status status); /* a failure ends the case */

static inline moe_dtype check_real(const check *c)
{
    return c->dtype == MOE_F64 ? MOE_F64 : MOE_F32;
}

/* ---- Operands -------------------------------------------------------------------------------- */

typedef struct extent {
    int rank;
    int64_t size[3];
} extent;

static inline extent dims1(int64_t a)
{
    return (extent){1, {a, 0, 0}};
}

static inline extent dims2(int64_t a, int64_t b)
{
    return (extent){2, {a, b, 0}};
}

static inline extent dims3(int64_t a, int64_t b, int64_t c)
{
    return (extent){3, {a, b, c}};
}

typedef enum layout {
    ROWS,    /* a unit inner stride */
    COLUMNS, /* the last two dimensions exchanged in memory */
    SPREAD,  /* no unit stride */
    DENSE    /* no gaps, under any placement */
} layout;

/* A tensor on the device and its image on the host. All around its elements lie guard bytes that
 * read as NaN. A zeroed operand is absent. */
typedef struct operand {
    const char *name;
    moe_tensor device;
    moe_tensor host;
} operand;

/* Set an input's image before the next RUN. An output belongs to the next RUN, which fills in its
 * image; for later ones it is an input. */
operand input(check *c, const char *name, moe_dtype dtype, extent shape, layout order);
operand output(check *c, const char *name, moe_dtype dtype, extent shape, layout order);
operand input_of(check *c, const char *name, moe_dtype dtype, extent shape, layout order,
                 const double *values);
moe_plan plan_input(check *c, const ref_plan *plan);
moe_buffer saved_output(check *c); /* of the size last measured */

/* ---- Calls ----------------------------------------------------------------------------------- */

/* Measures `call`, which must use c->context, then makes it twice in exactly that workspace. Both
 * times must give the same bits, and nothing but the outputs' elements may change. */
#define RUN(c, call)                                                                               \
    for (run_begin(c); run_continue(c, #call, call);)                                              \
    continue

/* Only fills in c->sizes. */
#define MEASURE(c, call) (run_begin(c), check_status(c, #call, call))

void run_begin(check *c);
bool run_continue(check *c, const char *call, moe_status status);

/* ---- Random inputs, the same on every machine ------------------------------------------------ */

double draw_unit(check *c); /* in [0,1) */
int64_t draw_below(check *c, int64_t end);
int64_t *draw_permutation(check *c, int64_t count);
/* Uniform in [low,high], in multiples of `step` unless that is zero. */
void draw_between(check *c, moe_tensor host, double low, double high, double step);
/* The same in [-amplitude,amplitude]. In a dense case they are normal instead, with that variance.
 */
void draw_around_zero(check *c, moe_tensor host, double amplitude, double step);
operand random_input(check *c, const char *name, moe_dtype dtype, extent shape, layout order,
                     double amplitude);
void fill_with(moe_tensor host, double value);
void fill_rows_from(moe_tensor host, int64_t first, double value);

typedef enum id_pattern {
    UNIFORM, /* k distinct experts for each token */
    RAGGED,  /* experts with 0, 1, 127 and 129 rows, a few absent slots, and the rest spread */
    WILD,    /* repeats within a token, and absent ids of every kind */
    HOT,     /* every first choice is expert 1 */
    SKEWED,  /* a few experts have most of the rows, and many have none */
    ABSENT   /* no slot is present */
} id_pattern;

void draw_ids(check *c, moe_tensor host, int64_t experts, id_pattern pattern);
/* Maps a random half of 2E ids to the E experts. */
operand expert_map_new(check *c, int64_t experts);

/* A case's `live` is 0 for no count, and else the count in memory, which may lie outside [0,T]. */
operand live_input(check *c, int64_t live);
int64_t live_count(int64_t live, int64_t tokens);
moe_tensor first_rows(moe_tensor tensor, int64_t count);

/* ---- Comparisons ----------------------------------------------------------------------------- */

/* What an error is measured over: see "Accuracy" in docs/semantics.md. */
typedef enum measure { BY_ROW, BY_TOKEN } measure;

double accuracy_bound(moe_dtype dtype);

/* Whether a case gets all the room that docs/semantics.md gives to results that rest on few
 * numbers. The tables' cases on inputs of few values do not need it, and are held tighter. */
static inline bool check_has_tails(const check *c)
{
    return c->dense || c->drawn;
}

/* Notes a width or an adapter's rank, as a small one doubles the bounds. */
static inline void check_width(check *c, int64_t width)
{
    c->narrow |= width < (check_has_tails(c) ? 16 : 8);
}

/* The bound is that of the case's type, or of `got` if that is coarser. Rows of `got` past those of
 * `want` must be zeros. It is a failure too if all zeros would have passed. */
void expect_close(check *c, const char *name, moe_tensor got, ref_matrix want, measure over);
void expect_within(check *c, const char *name, moe_tensor got, ref_matrix want, measure over,
                   double bound);
/* Each element within `tolerance`, and NaN just where it is wanted. Elements past those of `want`
 * must equal `rest`. */
void expect_near(check *c, const char *name, moe_tensor got, ref_matrix want, double tolerance,
                 double rest);
void expect_exact(check *c, operand got, ref_matrix want, double rest);
void expect_values(check *c, operand got, const double *values, double tolerance);
void expect_same_bits(check *c, const char *name, moe_tensor got, moe_tensor want);

#endif
