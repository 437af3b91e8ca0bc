/* Two ranks over NCCL, on the loopback interface. Where there is one card they share it, which NCCL
 * allows to ranks that pass as different hosts. */
#include "ranks.h"

#include <moe/parallel_nccl.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 2, SKIPPED = 77 };

#define MUST(call) must((call) == 0, #call)

static void must(bool succeeded, const char *call)
{
    if (!succeeded) {
        printf("FAIL %s: %s\n", call, moe_error_get());
        exit(1);
    }
}

/* With fixed rows an exchange captures into a graph, and replays with other ids. Every row comes
 * straight back, so a token of ones returns as the number of ranks that it visited. */
static void replay(moe_device *device, const moe_transport *transport)
{
    enum { T = 3, H = 8, BYTES = 1 << 16 };
    struct operands {
        _Alignas(MOE_BUFFER_ALIGNMENT) char workspace[BYTES], saved[BYTES];
        int32_t ids[T][RANKS], dropped, refused[RANKS];
        float x[T][H], y[T][H], rows[RANKS * T][H];
    } * m;
    cudaStream_t stream;
    MUST(cudaMalloc((void **)&m, sizeof *m));
    MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    const moe_context context = {sizeof context, device, stream, {m->workspace, 0, BYTES}};
    const moe_peers_args agreed = {sizeof agreed, NULL, RANKS, RANKS, H, MOE_F32, T};
    const moe_exchange_plan_args plan = {sizeof plan, moe_tensor_2d(m->ids, MOE_I32, T, RANKS),
                                         .dropped = moe_tensor_1d(&m->dropped, MOE_I32, 1),
                                         .saved = {m->saved, 0, BYTES}};
    moe_exchange_args trip = {sizeof trip, moe_tensor_2d(m->x, MOE_F32, T, H),
                              .rows = moe_tensor_2d(m->rows, MOE_F32, RANKS * T, H),
                              .refused = moe_tensor_1d(m->refused, MOE_I32, RANKS),
                              .saved = plan.saved};
    moe_peers *peers;
    moe_exchange *exchange;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    MUST(moe_peers_open(&context, transport, &agreed, &peers));
    MUST(moe_exchange_open(peers, &exchange));
    MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    MUST(moe_exchange_plan(exchange, &context, &plan));
    MUST(moe_exchange_send(exchange, &context, &trip));
    trip.x.memory = m->y;
    MUST(moe_exchange_return(exchange, &context, &trip));
    MUST(cudaStreamEndCapture(stream, &graph));
    MUST(cudaGraphInstantiate(&executable, graph, 0));

    static const int32_t ids[][T][RANKS] = {{{0, 1}, {1, 1}, {-1, -1}}, {{-1, 0}, {9, -1}, {1, 0}}};
    static const float visits[][T] = {{2, 1, 0}, {1, 0, 2}};
    float values[T * H];
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = 1;
    MUST(moe_memory_upload(device, stream, m->x, 0, values, sizeof values));
    for (size_t turn = 0; turn < COUNT(ids); turn++) {
        MUST(moe_memory_upload(device, stream, m->ids, 0, ids[turn], sizeof ids[turn]));
        MUST(cudaGraphLaunch(executable, stream));
        MUST(moe_memory_download(device, stream, values, m->y, 0, sizeof values));
        for (size_t i = 0; i < COUNT(values); i++)
            must(values[i] == visits[turn][i / H], "a replay's result");
    }
    printf("rank %d: ok   graph replay\n", transport->rank);
    MUST(cudaGraphExecDestroy(executable));
    MUST(cudaGraphDestroy(graph));
    moe_exchange_close(exchange);
    moe_peers_close(peers);
}

static int run_rank(int rank, int channel)
{
    int cards = 0;
    char name[32];
    snprintf(name, sizeof name, "rank%d", rank);
    setenv("NCCL_HOSTID", name, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    if (cudaGetDeviceCount(&cards) != cudaSuccess || cards == 0) {
        puts("skipped: there is no NVIDIA GPU");
        return SKIPPED;
    }
    ncclUniqueId id;
    ncclComm_t comm;
    moe_device *device;
    if (rank == 0)
        MUST(ncclGetUniqueId(&id));
    must((rank ? read(channel, &id, sizeof id) : write(channel, &id, sizeof id)) == sizeof id,
         "passing NCCL's id");
    snprintf(name, sizeof name, "cuda:%d", rank % cards);
    MUST(cudaSetDevice(rank % cards));
    MUST(ncclCommInitRank(&comm, RANKS, id, rank));
    MUST(moe_device_open(name, NULL, &device));
    const moe_transport transport = moe_transport_nccl(comm);
    const int failed = run_ranks(device, &transport);
    replay(device, &transport);
    moe_device_close(device);
    MUST(ncclCommDestroy(comm));
    return failed > 0;
}

int main(void)
{
    int ends[2];
    int status = 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    MUST(pipe(ends));
    const pid_t child = fork();
    must(child >= 0, "fork");
    alarm(120);
    if (child == 0)
        return run_rank(1, ends[0]);
    const int own = run_rank(0, ends[1]);
    must(waitpid(child, &status, 0) == child, "waitpid");
    return own ? own : status != 0;
}
