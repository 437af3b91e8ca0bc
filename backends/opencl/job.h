/* The work of one descriptor: its scratch and its launches. `query` runs the same code with no
 * launch, so that the scratch asked for cannot drift from its use. */
#ifndef MOE_OPENCL_JOB_H
#define MOE_OPENCL_JOB_H

#include "backends/opencl/programs.h"
#include "backends/opencl/shared.h"
#include "core/runtime/tensor.h"

typedef struct job {
    device *device;
    moe_launch *launch; /* null in a query */
    moe_answer answer;  /* its kernel is null if the descriptor is declined */
    moe_status status;  /* after a failure nothing more is launched */
} job;

/* One of a kernel's parameters, as TENSOR, MAP or a number declares it. */
typedef struct argument {
    enum {
        ARGUMENT_END,
        ARGUMENT_TENSOR,
        ARGUMENT_MAP,
        ARGUMENT_INT,
        ARGUMENT_LONG,
        ARGUMENT_REAL
    } kind;
    union {
        const moe_tensor *tensor;
        const moe_row_map *map;
        int64_t integer;
        double real;
    };
} argument;

#define TENSOR(value) ((argument){ARGUMENT_TENSOR, .tensor = &(value)})
#define MAP(value) ((argument){ARGUMENT_MAP, .map = &(value)})
#define INT(value) ((argument){ARGUMENT_INT, .integer = (value)})
#define LONG(value) ((argument){ARGUMENT_LONG, .integer = (value)})
#define REAL(value) ((argument){ARGUMENT_REAL, .real = (value)})

#define LAUNCH(job, variant, name, groups, ...)                                                    \
    job_launch(job, variant, name, groups, (const argument[]){__VA_ARGS__, {0}})

void job_launch(job *j, variant program, const char *name, int64_t groups,
                const argument *arguments);

/* A kernel with wide groups may be allowed smaller ones than the device's largest, if it takes many
 * registers. Then this gives the small tile, or failing that the narrow program. Only the built
 * kernel can tell, so the scratch must not depend on the answer. */
variant job_fit(job *j, variant program, const char *name);

/* A dense tensor in the scratch. */
moe_tensor job_take(job *j, moe_dtype dtype, int64_t rows, int64_t columns);

static inline int64_t lesser(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t greater(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

/* A program that reads its tensors' types at run time, and computes in `dtype`'s real type. */
static inline variant in_real(const char *name, moe_dtype dtype)
{
    return (variant){.source = name, .storage = moe_real_dtype(dtype)};
}

/* The work-groups of a kernel that takes a segment of a vector each. */
static inline int64_t segments(int64_t vectors, int64_t width)
{
    return vectors * moe_divide_up(width, SEGMENT);
}

#endif
