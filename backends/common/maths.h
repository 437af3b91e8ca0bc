/* The activations, the scores, the ranking order and long sums, once for every driver. This is
 * valid C, CUDA C++ and OpenCL C. Before including it, define:
 *
 *   MOE_MATHS  what precedes a function. C and OpenCL C give `static inline` and typedef moe_real;
 *              C++ gives `template <typename moe_real> __device__ inline`.
 *   MOE_EXP    optionally, the exponential to use.
 *
 * and have moe.h's enumerators, and NAN, exp, erfc, log1p and sqrt for moe_real, in scope. */
#ifndef MOE_COMMON_MATHS_H
#define MOE_COMMON_MATHS_H

#ifndef MOE_EXP
#define MOE_EXP exp
#endif

/* Added to a sum of scores that divides them, under any rule but softmax. */
#define MOE_SCORE_EPSILON 1e-20

/* Under tanh-GELU, f(g) = g * sigmoid(ALPHA * g + BETA * g^3). */
#define MOE_GELU_TANH_ALPHA 1.5957691216057308
#define MOE_GELU_TANH_BETA 0.07135481627260025

/* A sum over tokens may have millions of terms of one sign, whose rounding errors would add up. So
 * it is made in runs of about this many terms, each of which is carried into a total. */
#define MOE_RUN_TERMS 128

/* Adds a run's sum to *total. Returns what that addition rounded away, which starts the next run.
 */
MOE_MATHS moe_real moe_carry(moe_real *total, moe_real run)
{
    const moe_real before = *total;
    *total = before + run;
    const moe_real lost = (before - *total) + run;
    return lost * 0 == 0 ? lost : 0; /* an infinite total must not turn into NaN */
}

MOE_MATHS moe_real moe_sigmoid(moe_real z)
{
    return 1 / (1 + MOE_EXP(-z));
}

/* f(g), and f'(g) in *slope. */
MOE_MATHS moe_real moe_function_value(int function, moe_real alpha, moe_real g, moe_real *slope)
{
    if (function == MOE_SILU) {
        const moe_real s = moe_sigmoid(alpha * g);
        *slope = s + alpha * g * s * (1 - s);
        return g * s;
    }
    if (function == MOE_GELU_TANH) {
        const moe_real linear = (moe_real)MOE_GELU_TANH_ALPHA;
        const moe_real cubic = (moe_real)MOE_GELU_TANH_BETA * g * g;
        const moe_real s = moe_sigmoid(g * (linear + cubic));
        *slope = s + g * s * (1 - s) * (linear + 3 * cubic);
        return g * s;
    }
    if (function == MOE_GELU) {
        const moe_real cdf = erfc(g * (moe_real)-0.7071067811865476) / 2; /* 1 + erf would cancel */
        *slope = cdf + g * (moe_real)0.3989422804014327 * MOE_EXP(-g * g / 2);
        return g * cdf;
    }
    const moe_real positive = g <= 0 ? 0 : g; /* keeps NaN */
    if (function == MOE_RELU) {
        *slope = g <= 0 ? 0 : 1;
        return positive;
    }
    if (function == MOE_RELU_SQUARED) {
        *slope = 2 * positive;
        return positive * positive;
    }
    *slope = NAN;
    return NAN;
}

/* The clamps are comparisons because fmin would turn NaN into the limit. */
MOE_MATHS moe_real moe_clamp_gate(moe_real gate, moe_real limit)
{
    return gate > limit ? limit : gate;
}

MOE_MATHS moe_real moe_clamp_up(moe_real up, moe_real limit)
{
    return up > limit ? limit : up < -limit ? -limit : up;
}

/* The gated activation, and its partial derivatives. The gradient passes at exactly the limit. */
MOE_MATHS moe_real moe_gated_value(int function, moe_real alpha, moe_real limit, moe_real up_offset,
                                   moe_real gate, moe_real up, moe_real *by_gate, moe_real *by_up)
{
    moe_real slope;
    const moe_real f = moe_function_value(function, alpha, moe_clamp_gate(gate, limit), &slope);
    const moe_real u = moe_clamp_up(up, limit) + up_offset;
    *by_gate = gate > limit ? 0 : slope * u;
    *by_up = up > limit || up < -limit ? 0 : f;
    return f * u;
}

/* An expert's score under any rule but softmax, and its derivative in *slope. */
MOE_MATHS moe_real moe_score_value(int score, moe_real z, moe_real *slope)
{
    if (score == MOE_SCORE_IDENTITY) {
        *slope = 1;
        return z;
    }
    /* One exponential of -|z| gives both sides of the sigmoid with no cancellation. */
    const moe_real small = MOE_EXP(z > 0 ? -z : z);
    const moe_real sigmoid = (z > 0 ? 1 : small) / (1 + small);
    if (score == MOE_SCORE_SIGMOID) {
        *slope = small / ((1 + small) * (1 + small));
        return sigmoid;
    }
    const moe_real root = sqrt((z > 0 ? z : 0) + log1p(small));
    *slope = root == 0 ? 0 : sigmoid / (2 * root);
    return root;
}

/* Whether (a, a_id) ranks before (b, b_id): NaN first, then larger, then the lower id. */
MOE_MATHS int moe_ranks_before(moe_real a, int a_id, moe_real b, int b_id)
{
    const int a_nan = a != a; /* NOLINT(misc-redundant-expression) */
    const int b_nan = b != b; /* NOLINT(misc-redundant-expression) */
    if (a_nan != b_nan)
        return a_nan;
    return a > b || (!(a < b) && a_id < b_id);
}

/* The same order for fp32 values as an unsigned key made from their bits: larger ranks first. No
 * value has key 0. It is a macro only because it has no moe_real for C++ to deduce. */
#define MOE_RANK_KEY(bits)                                                                         \
    (((bits)&0x7fffffffu) > 0x7f800000u ? 0xffffffffu                                              \
     : (bits) > 0x80000000u             ? ~(bits)                                                  \
                                        : (bits) | 0x80000000u)

#endif
