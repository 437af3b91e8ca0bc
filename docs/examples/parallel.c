/* Expert parallelism over MPI, on the CPU: run it as `mpirun -n 2 parallel`. Expert e multiplies a
 * positive input by e + 1, and each of the two ranks holds two experts. */
#include <moe/parallel_mpi.h>
#include <stdio.h>

enum { T = 4, H = 1, E = 4, K = 2, RANKS = 2, OWN = E / RANKS, BYTES = 1 << 16 };

static void must(moe_status status)
{
    if (status != MOE_OK) {
        fprintf(stderr, "%s\n", moe_error_get());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int count, char **arguments)
{
    static _Alignas(MOE_BUFFER_ALIGNMENT) char workspace[BYTES], saved[BYTES];
    MPI_Init(&count, &arguments);
    MPI_Comm comm = MPI_COMM_WORLD;
    const moe_transport transport = moe_transport_mpi(&comm);
    moe_context context = {sizeof context, .workspace = {workspace, 0, BYTES}};
    must(moe_device_open("cpu", NULL, &context.device));

    /* Once: the ranks agree on the shapes. */
    const moe_peers_args shapes = {sizeof shapes, .experts = E, .top_k = K, .hidden = H,
                                   .dtype = MOE_F32};
    moe_peers *peers;
    moe_exchange *exchange;
    must(moe_peers_open(&context, &transport, &shapes, &peers));
    must(moe_exchange_open(peers, &exchange));

    float in[OWN] = {1, 1}, out[OWN] = {OWN * transport.rank + 1, OWN * transport.rank + 2};
    const moe_projection up = {sizeof up, .weight = moe_tensor_3d(in, MOE_F32, OWN, 1, H)};
    const moe_projection down = {sizeof down, .weight = moe_tensor_3d(out, MOE_F32, OWN, H, 1)};
    const moe_activation relu = {sizeof relu, .function = MOE_RELU, .gating = MOE_GATE_NONE};
    const moe_mlp mlp = {sizeof mlp, .gate_up = &up, .down = &down, .activation = &relu};

    /* Each step: plan, and learn how many rows will arrive. */
    int32_t ids[T][K] = {{0, 1}, {1, 2}, {2, 3}, {3, 0}}, row_ids[RANKS * T][K];
    float x[T] = {1, 1, 1, 1}, weights[T][K] = {{1, 1}, {1, 1}, {1, 1}, {1, 1}}, y[T];
    float rows[RANKS * T], row_weights[RANKS * T][K], sums[RANKS * T];
    const moe_exchange_plan_args plan = {sizeof plan, .ids = moe_tensor_2d(ids, MOE_I32, T, K),
                                         .saved = {saved, 0, BYTES}};
    must(moe_exchange_plan(exchange, &context, &plan));
    const int64_t r = moe_exchange_rows(exchange);

    const moe_exchange_args send = {sizeof send,
                                    .x = moe_tensor_2d(x, MOE_F32, T, H),
                                    .weights = moe_tensor_2d(weights, MOE_F32, T, K),
                                    .rows = moe_tensor_2d(rows, MOE_F32, r, H),
                                    .row_weights = moe_tensor_2d(row_weights, MOE_F32, r, K),
                                    .row_ids = moe_tensor_2d(row_ids, MOE_I32, r, K),
                                    .saved = plan.saved};
    const moe_experts_args experts = {sizeof experts,
                                      .experts = &mlp,
                                      .x = send.rows,
                                      .ids = send.row_ids,
                                      .weights = send.row_weights,
                                      .y = moe_tensor_2d(sums, MOE_F32, r, H)};
    const moe_exchange_args back = {sizeof back, .x = moe_tensor_2d(y, MOE_F32, T, H),
                                    .rows = experts.y, .saved = plan.saved};
    must(moe_exchange_send(exchange, &context, &send));
    must(moe_experts_forward(&context, &experts));
    must(moe_exchange_return(exchange, &context, &back));
    printf("rank %d received %d rows; y = %g %g %g %g\n", transport.rank, (int)r, y[0], y[1], y[2],
           y[3]);

    moe_exchange_close(exchange);
    moe_peers_close(peers);
    moe_device_close(context.device);
    return MPI_Finalize();
}
