/* What the tiled row GEMM and the decoding kernels share: their parameters, and their epilogue. */
#ifndef MOE_OPENCL_ROW_PRODUCT_H
#define MOE_OPENCL_ROW_PRODUCT_H

#include "backends/opencl/kernels/quad.h"
#include "backends/opencl/kernels/row_map.h"

typedef struct row_product {
    row_map map;
    tensor ids, in, weight, bias, addend, scale, out;
    int in_at, out_at;
    bool along_depth; /* the weight's elements are neighbours along K */
    bool packed;      /* the input and the weight can be read as aligned quads */
} row_product;

#define ROW_PRODUCT                                                                                \
    MAP, TENSOR(ids), TENSOR(in), TENSOR(weight), TENSOR(bias), TENSOR(addend), TENSOR(scale),     \
        TENSOR(out), const int in_at, const int out_at, const int along_depth, const int packed

/* Makes the row_product `p`. */
#define OPEN_ROW_PRODUCT                                                                           \
    OPEN_MAP;                                                                                      \
    OPEN(ids);                                                                                     \
    OPEN(in);                                                                                      \
    OPEN(weight);                                                                                  \
    OPEN(bias);                                                                                    \
    OPEN(addend);                                                                                  \
    OPEN(scale);                                                                                   \
    OPEN(out);                                                                                     \
    const row_product p = {map,   ids, in,    weight, bias,        addend,                         \
                           scale, out, in_at, out_at, along_depth, packed}

typedef struct row_info {
    int expert, row, slot;
} row_info;

FUNCTION global const storage *input_of(const row_product *p, row_info r)
{
    return elements(p->in) + place_of(p->map, p->in_at, r.row, r.slot) * p->in.stride[0];
}

FUNCTION void finish(const row_product *p, row_info r, real scale, int column, real sum)
{
    if (column < p->out.columns)
        store(p->out, at(p->out, place_of(p->map, p->out_at, r.row, r.slot), column),
              scale * (sum + load_optional(p->bias, r.expert, column) +
                       load_optional(p->addend, r.row, column)));
}

#endif
