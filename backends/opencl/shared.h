/* What the host code and the kernels must agree on. This is valid C and OpenCL C. */
#ifndef MOE_OPENCL_SHARED_H
#define MOE_OPENCL_SHARED_H

#ifdef __OPENCL_VERSION__
#define MOE_INT64 long
#else
#include <stdint.h>
#define MOE_INT64 int64_t
#endif

/* The work-items in a group: of a GEMM or a column sum, unless its program is built narrow, and of
 * every other kernel. */
#define WIDE_ITEMS 256
#define ITEMS 64

/* The columns of a vector that one group takes, in the kernels that stream vectors. */
#define SEGMENT (4 * ITEMS)

/* The columns of a group: in a column sum, and in the two decoding kernels. */
#define SUM_COLUMNS 16
#define ALONG_COLUMNS 8
#define ACROSS_COLUMNS 32

/* A cl_mem cannot be part of a struct, so a tensor is two arguments: its memory, then this. */
typedef struct layout {
    MOE_INT64 offset;
    MOE_INT64 stride[3];
    int dtype;   /* 0 if the tensor is absent */
    int columns; /* its last dimension */
} layout;

#endif
