#include "tests/emulator/hopper/copy_engine.h"

#include <vector>

#include "backends/gpu/support/types.h"
#include "tests/emulator/hopper/barriers.h"

namespace moe::emulator
{
namespace
{

struct Box {
    TensorMap map;
    Corner corner;
    char *shared;

    Box(const TensorMap &of, Corner at, uint32_t address)
        : map(of), corner(at), shared(in_shared(address, 8 * of.line_bytes))
    {
        if (corner.inner * map.strides[0] % 16 != 0)
            fail("a box does not start on 16 bytes");
    }

    int bytes() const
    {
        return map.lines * map.line_bytes;
    }

    /* Calls visit(in shared memory, in the tensor, bytes) for each pack that is in the tensor. */
    template <typename Visit>
    void each_pack(Visit visit) const
    {
        const auto holds = [&](int d, int64_t i) { return i >= 0 && i < map.lengths[d]; };
        for (int at = 0; at < bytes() && holds(2, corner.plane); at += 16) {
            const int64_t inner = corner.inner + at % map.line_bytes / map.strides[0];
            const int64_t outer = corner.outer + at / map.line_bytes;
            if (holds(0, inner) && holds(1, outer))
                visit(shared + swizzle(at, map.line_bytes),
                      map.data + inner * map.strides[0] + outer * map.strides[1] +
                          corner.plane * map.strides[2],
                      lesser<int64_t>(16, (map.lengths[0] - inner) * map.strides[0]));
        }
    }
};

struct Store {
    Box box;
    bool adds;
};

std::vector<Store> stores[max_threads];

template <typename T>
void add(char *to, const char *from, int64_t bytes)
{
    T *sums = reinterpret_cast<T *>(to);
    for (size_t i = 0; i < bytes / sizeof(T); i++)
        sums[i] = narrow<T>(widen(sums[i]) + widen(reinterpret_cast<const T *>(from)[i]));
}

} // namespace

bool TensorMap::is_legal() const
{
    for (const int64_t length : lengths) {
        if (length < 1 || length > int64_t(1) << 32)
            return false;
    }
    const uint64_t both = strides[1] | strides[2];
    return (reinterpret_cast<uintptr_t>(data) | both) % 16 == 0 && both >> 40 == 0 && lines <= 256;
}

void load_box(uint32_t to, const TensorMap &map, Corner corner, uint32_t barrier)
{
    const Box box(map, corner, to);
    MemoryBarrier *told = &MemoryBarrier::at(barrier);
    memset(box.shared, 0xff, box.bytes());
    later([=] {
        memset(box.shared, 0, box.bytes());
        box.each_pack(
            [](char *shared, const char *tensor, int64_t bytes) { memcpy(shared, tensor, bytes); });
        told->land(box.bytes());
    });
}

void store_box(const TensorMap &map, Corner corner, uint32_t from, bool adds)
{
    if (adds && !map.is_floating)
        fail("a box is added in a type that the emulator lacks");
    stores[thread_in_cluster()].push_back({Box(map, corner, from), adds});
}

void finish_box_stores()
{
    std::vector<Store> &own = stores[thread_in_cluster()];
    for (const Store &store : own) {
        store.box.each_pack([&](const char *shared, char *tensor, int64_t bytes) {
            if (store.adds)
                (store.box.map.strides[0] == 2 ? add<bf16> : add<float>)(tensor, shared, bytes);
            else
                memcpy(tensor, shared, bytes);
        });
    }
    own.clear();
}

} // namespace moe::emulator
