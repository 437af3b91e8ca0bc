#include "python/extension/layouts.h"

#include "backends/common/formats/list.h"

#include <moe/compat.h>
#include <moe/parallel.h>

/* clang-format off */
/* Python's names for the values of each enumerated type. */
static const char *const moe_score_names[] = {"softmax", "sigmoid", "sqrt_softplus", "identity", NULL};
static const char *const moe_order_names[] = {"score", "id", NULL};
static const char *const moe_group_score_names[] = {"top2", "max", NULL};
static const char *const moe_keep_names[] = {"lowest_slot", "first_choices", "largest_weight", NULL};
static const char *const moe_place_names[] = {"row", "slot", "token", NULL};
static const char *const moe_function_names[] = {"silu", "gelu", "gelu_tanh", "relu", "relu2", NULL};
static const char *const moe_gating_names[] = {"halves", "interleaved", "none", NULL};
#define FORMAT_NAME(format, name, ...) [format] = (name),
static const char *const moe_format_names[] = {"default", MOE_EACH_FORMAT(FORMAT_NAME) NULL};

/* TYPE_layout for each struct, and the lists CALLS and EXCHANGES: from_headers.py writes these. */
#include "from_headers.h"

/* An exchange comes where a backward call has its gradients. */
typedef struct party {
    uint64_t size;
    moe_exchange *exchange;
    int64_t withdraw;
} party;
static const layout party_layout = {sizeof(party), (const field[]){
    {"exchange", FIELD_CAPSULE, offsetof(party, exchange), NULL, NULL},
    {"withdraw", FIELD_INT64, offsetof(party, withdraw), NULL, NULL}, {0}}};

/* C does not allow a call through a pointer of another type, so each function has an adapter. */
#define ADAPT_FORWARD(function, args_type) \
    static moe_status call_##function(const moe_context *c, const void *args, const void *grads) \
    { (void)grads; return function(c, args); }
#define ADAPT_BACKWARD(function, args_type, grads_type) \
    static moe_status call_##function(const moe_context *c, const void *args, const void *grads) \
    { return function(c, args, grads); }
CALLS(ADAPT_FORWARD, ADAPT_BACKWARD)
#define ADAPT_EXCHANGE(function, args_type) \
    static moe_status call_##function(const moe_context *c, const void *args, const void *given) \
    { \
        const party *own = given; \
        return !own->withdraw ? function(own->exchange, c, args) \
               : c->measure ? MOE_OK : function(own->exchange, c, NULL); \
    }
EXCHANGES(ADAPT_EXCHANGE)

#define LIST_FORWARD(function, args) {#function, &args##_layout, NULL, call_##function},
#define LIST_BACKWARD(function, args, grads) \
    {#function, &args##_layout, &grads##_layout, call_##function},
#define LIST_EXCHANGE(function, args) LIST_BACKWARD(function, args, party)
const entry entries[] = {CALLS(LIST_FORWARD, LIST_BACKWARD) EXCHANGES(LIST_EXCHANGE) {0}};
/* clang-format on */
