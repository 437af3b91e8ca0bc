/* Every weight format, one row each. Core's checks, every driver's generic kernels and the Python
 * binding are made from this list. It is valid C, CUDA C++ and OpenCL C.
 *
 *   format, name   its moe_format, and its name in messages and in Python
 *   decoder        the function that gives its codes' values: see decoder.h
 *   codes          the weight's type in a descriptor: MOE_U8, unless a code has a type of its own
 *   values, bytes  a line is whole blocks of this many values, each in this many bytes. `values` is
 *                  16 or a multiple of 32, or 1 for codes of one byte
 *   scales         the types that its scales may have, as bits; 0 if they lie inside the blocks
 *   out, in        the outputs and inputs that share a scale. `in` is a multiple of 16, and
 *                  of `values`
 *   options        the bits below */
#ifndef MOE_COMMON_FORMATS_LIST_H
#define MOE_COMMON_FORMATS_LIST_H

enum {
    MOE_ANY_BLOCKS = 1,  /* `out` and `in` are only defaults. `values` may then be at most 32 */
    MOE_ZERO_POINTS = 2, /* it may have one beside each scale */
    MOE_TENSOR_SCALE = 4 /* it has a further scale for each expert */
};

#define MOE_FLOAT_SCALES (1 << MOE_F32 | 1 << MOE_F16 | 1 << MOE_BF16)

/* clang-format off */
#define MOE_EACH_FORMAT(X) \
    X(MOE_FORMAT_MXFP4, "mxfp4", moe_decode_mxfp4, MOE_E2M1, 32, 16, 1 << MOE_E8M0, 1, 32, 0) \
    X(MOE_FORMAT_FP8, "fp8", moe_decode_fp8, MOE_E4M3, 1, 1, MOE_FLOAT_SCALES | 1 << MOE_E8M0, 128, 128, MOE_ANY_BLOCKS) \
    X(MOE_FORMAT_NVFP4, "nvfp4", moe_decode_nvfp4, MOE_E2M1, 16, 8, 1 << MOE_E4M3, 1, 16, MOE_TENSOR_SCALE) \
    X(MOE_FORMAT_UINT4, "uint4", moe_decode_uint4, MOE_U8, 16, 8, MOE_FLOAT_SCALES, 1, 128, MOE_ANY_BLOCKS | MOE_ZERO_POINTS) \
    X(MOE_FORMAT_UINT8, "uint8", moe_decode_uint8, MOE_U8, 1, 1, MOE_FLOAT_SCALES, 1, 128, MOE_ANY_BLOCKS | MOE_ZERO_POINTS) \
    X(MOE_FORMAT_INT8, "int8", moe_decode_int8, MOE_U8, 1, 1, MOE_FLOAT_SCALES, 1, 128, MOE_ANY_BLOCKS | MOE_ZERO_POINTS) \
    X(MOE_FORMAT_Q4_0, "q4_0", moe_decode_q4_0, MOE_U8, 32, 18, 0, 1, 32, 0) \
    X(MOE_FORMAT_Q4_1, "q4_1", moe_decode_q4_1, MOE_U8, 32, 20, 0, 1, 32, 0) \
    X(MOE_FORMAT_Q5_0, "q5_0", moe_decode_q5_0, MOE_U8, 32, 22, 0, 1, 32, 0) \
    X(MOE_FORMAT_Q5_1, "q5_1", moe_decode_q5_1, MOE_U8, 32, 24, 0, 1, 32, 0) \
    X(MOE_FORMAT_Q8_0, "q8_0", moe_decode_q8_0, MOE_U8, 32, 34, 0, 1, 32, 0) \
    X(MOE_FORMAT_Q2_K, "q2_k", moe_decode_q2_k, MOE_U8, 256, 84, 0, 1, 256, 0) \
    X(MOE_FORMAT_Q3_K, "q3_k", moe_decode_q3_k, MOE_U8, 256, 110, 0, 1, 256, 0) \
    X(MOE_FORMAT_Q4_K, "q4_k", moe_decode_q4_k, MOE_U8, 256, 144, 0, 1, 256, 0) \
    X(MOE_FORMAT_Q5_K, "q5_k", moe_decode_q5_k, MOE_U8, 256, 176, 0, 1, 256, 0) \
    X(MOE_FORMAT_Q6_K, "q6_k", moe_decode_q6_k, MOE_U8, 256, 210, 0, 1, 256, 0) \
    X(MOE_FORMAT_IQ4_NL, "iq4_nl", moe_decode_iq4_nl, MOE_U8, 32, 18, 0, 1, 32, 0) \
    X(MOE_FORMAT_IQ4_XS, "iq4_xs", moe_decode_iq4_xs, MOE_U8, 256, 136, 0, 1, 256, 0) \
    X(MOE_FORMAT_GGUF_MXFP4, "gguf_mxfp4", moe_decode_gguf_mxfp4, MOE_U8, 32, 17, 0, 1, 32, 0) \
    /* the end of the list */
/* clang-format on */

#endif
