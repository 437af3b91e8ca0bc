#include "tests/emulator/hopper/products.h"

#include "backends/gpu/support/types.h"
#include "tests/emulator/hopper/barriers.h"
#include "tests/emulator/hopper/copy_engine.h"
#include "tests/emulator/hopper/small_floats.h"

namespace moe::emulator
{
namespace
{

constexpr int warp_rows = 16, most_depth = 32, most_columns = 256;

/* A warp's sixteen rows of a product. Its first lane does the work of all. */
struct Started {
    Product product;
    unsigned group;
    float *sums[warp];
    const uint32_t *a_words[warp];
};

struct Queue {
    static constexpr unsigned size = 32;
    Started entries[size];
    unsigned started[warp], finished, groups;
};

Queue queues[max_threads / warp];

Queue &own_queue()
{
    return queues[thread_in_cluster() / warp];
}

float value_at(const void *element, moe_dtype dtype)
{
    return dtype == MOE_E4M3  ? from_e4m3(*static_cast<const uint8_t *>(element))
           : dtype == MOE_F16 ? widen(*static_cast<const f16 *>(element))
                              : widen(*static_cast<const bf16 *>(element));
}

/* Fills in to[depth][line - first]. Eight rows of 128 bytes lie together, and a row is a line or,
 * if the operand is transposed, one depth of 64 lines. */
template <int Lines>
void read_operand(const Operand &operand, moe_dtype dtype, int first, int lines, float (*to)[Lines])
{
    const auto field = [&](int at) { return uint32_t(operand.descriptor >> at & 0x3fff) * 16; };
    const uint32_t start = field(0), next_box = field(16), next_eight = field(32);
    const int size = dtype == MOE_E4M3 ? 1 : 2;
    if (operand.descriptor >> 62 != 1)
        fail("an operand is not under the 128-byte swizzle");
    for (int line = first; line < first + lines; line++) {
        for (int depth = 0; depth < most_depth / size; depth++) {
            const int row = operand.is_transposed ? depth : line;
            const uint32_t along =
                operand.is_transposed ? line / 64 * next_box + line % 64 * size : depth * size;
            const uint32_t address = start + row / 8 * next_eight + row % 8 * 128 + along;
            to[depth][line - first] = value_at(dynamic_shared + swizzle(address, 128), dtype);
        }
    }
}

void finish(const Started &started)
{
    static float a[most_depth][warp_rows], b[most_depth][most_columns];
    const Product &product = started.product;
    read_operand(product.b, product.dtype, 0, product.columns, b);
    if (!started.a_words[0])
        read_operand(product.a, product.dtype, int(thread_index.x / warp % 4) * warp_rows,
                     warp_rows, a);
    for (int l = 0; l < warp && started.a_words[0]; l++) {
        for (int i = 0; i < 8; i++)
            a[l % 4 * 2 + i % 2 + i / 4 * 8][l / 4 + i / 2 % 2 * 8] =
                value_at(reinterpret_cast<const uint16_t *>(started.a_words[l]) + i, product.dtype);
    }
    for (int row = 0; row < warp_rows; row++) {
        float terms[most_columns] = {};
        for (int depth = 0; depth < (product.dtype == MOE_E4M3 ? most_depth : most_depth / 2);
             depth++) {
            for (int column = 0; column < most_columns; column++)
                terms[column] += a[depth][row] * b[depth][column];
        }
        for (int column = 0; column < product.columns; column++) {
            float &sum =
                started
                    .sums[row % 8 * 4 + column / 2 % 4][column / 8 * 4 + row / 8 * 2 + column % 2];
            sum = (product.adds ? sum : 0) + terms[column];
        }
    }
}

} // namespace

void start_product(const Product &product, float *sums, const uint32_t *a_words)
{
    Queue &queue = own_queue();
    if (queue.started[lane()] - queue.finished == Queue::size)
        fail("too many products are under way");
    Started &entry = queue.entries[queue.started[lane()]++ % Queue::size];
    if (lane() == 0) {
        entry.product = product;
        entry.group = queue.groups;
    }
    entry.sums[lane()] = sums;
    entry.a_words[lane()] = a_words;
}

void commit_products()
{
    own_queue().groups += lane() == 0;
}

void wait_for_products(int still_running)
{
    const Exchange<int> all_have_started(0);
    Queue &queue = own_queue();
    for (; lane() == 0 && queue.finished != queue.started[0]; queue.finished++) {
        const Started &next = queue.entries[queue.finished % Queue::size];
        if (queue.groups - next.group <= unsigned(still_running))
            break;
        finish(next);
    }
}

} // namespace moe::emulator
