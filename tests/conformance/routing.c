/* What the routing and the layer cases share: the options' tensors, and judging the choices. */
#include "cases.h"

#include <math.h>

routing_pair routing_new(check *c, moe_routing options, model_shape shape, bool selection_bias,
                         moe_dtype given_ids)
{
    options.size = sizeof options;
    options.top_k = shape.top_k;
    routing_pair pair = {options, options};
    if (selection_bias) {
        const double amplitude =
            options.score == MOE_SCORE_SOFTMAX ? 2. / (double)shape.experts : 0.2;
        const operand bias =
            random_input(c, "routing.bias", MOE_F32, dims1(shape.experts), DENSE, amplitude);
        pair.device.bias = bias.device;
        pair.host.bias = bias.host;
    }
    if (given_ids) {
        const operand ids =
            input(c, "given_ids", given_ids, dims2(shape.tokens, shape.top_k), ROWS);
        draw_ids(c, ids.host, shape.experts, WILD);
        pair.device.given_ids = ids.device;
        pair.host.given_ids = ids.host;
    }
    return pair;
}

void expect_choices(check *c, const moe_routing *routing, ref_matrix logits, operand ids,
                    operand weights, bool own_logits)
{
    const bool computed = routing->bias.dtype || routing->groups > 1;
    const double margin = own_logits ? 1e-4 : computed ? 1e-6 : 0;
    const ref_matrix chosen = ref_load(first_rows(ids.host, logits.rows));
    const int64_t token = ref_route_dispute(routing, logits, chosen, margin);
    if (token >= 0) {
        const ref_matrix own = ref_route_ids(routing, logits);
        int64_t j = 0;
        while (ref_at(own, token, j) == ref_at(chosen, token, j))
            j++;
        check_fail(c, "ids row %lld, column %lld is %g, not %g", (long long)token, (long long)j,
                   ref_at(chosen, token, j), ref_at(own, token, j));
        check_stop(c);
    }
    expect_exact(c, ids, chosen, -1);

    const ref_matrix want = ref_route_weights(routing, logits, chosen);
    const double scale = routing->scale != 0 ? fabs(routing->scale) : 1;
    if (weights.host.dtype == MOE_F32)
        expect_near(c, weights.name, weights.host, want, (own_logits ? 1e-5 : 1e-6) * scale, 0);
    else
        expect_close(c, weights.name, weights.host, want, BY_ROW);
}
