/* CUTLASS's grouped GEMM for the generation MOE_CUTLASS_GENERATION, 90 or 100. A block makes a
 * 128x256 tile, 64 deep at a step. */
#include "backends/cuda/grouped/gemm.h"

/* CUTLASS 4.3 calls libcuda for this, which the driver does not link. */
#include <cuda.h>
#define cuDriverGetVersion(version) CUresult(cudaDriverGetVersion(version))

#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

namespace moe::grouped
{
namespace
{

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;

#if MOE_CUTLASS_GENERATION == 90
using Architecture = cutlass::arch::Sm90;
using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>; /* one block's */
using LoopSchedule = gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
using StoreSchedule = epilogue::PtrArrayTmaWarpSpecializedCooperative;
#else
using Architecture = cutlass::arch::Sm100;
using Tile = cute::Shape<cute::_256, cute::_256, cute::_64>; /* the pair's */
using LoopSchedule = gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100;
using StoreSchedule = epilogue::PtrArrayTmaWarpSpecialized2Sm;
#endif

/* A pair of blocks shares its columns, but pads an expert's rows to twice as many. Blackwell's
 * instruction needs one, and on Hopper it pays only where the rows are the depth. */
template <Form form>
using Cluster =
    cute::Shape<cute::Int<MOE_CUTLASS_GENERATION == 90 && form != Form::reduction ? 1 : 2>,
                cute::_1, cute::_1>;
using Units = cutlass::arch::OpClassTensorOp;
using Shapes = gemm::GroupProblemShape<cute::Shape<int32_t, int32_t, int32_t>>;

/* To CUTLASS, a pointer to a layout means that each problem has its own stride. */
template <bool IsRowMajor>
using Layout =
    cute::conditional_t<IsRowMajor, cutlass::layout::RowMajor, cutlass::layout::ColumnMajor> *;

template <typename T>
constexpr int pack = 16 / sizeof(T);

template <Form form, typename Out>
using Store = typename epilogue::collective::CollectiveBuilder<
    Architecture, Units, Tile, Cluster<form>, epilogue::collective::EpilogueTileAuto, float, float,
    Out, Layout<true>, pack<Out>, Out, Layout<true>, pack<Out>, StoreSchedule,
    epilogue::fusion::LinearCombination<Out, float>>::CollectiveOp;

template <typename T, Form form, typename Out>
using Loop = typename gemm::collective::CollectiveBuilder<
    Architecture, Units, T, Layout<form != Form::reduction>, pack<T>, T, Layout<form != Form::rows>,
    pack<T>, float, Tile, Cluster<form>,
    gemm::collective::StageCountAutoCarveout<int(sizeof(typename Store<form, Out>::SharedStorage))>,
    LoopSchedule>::CollectiveOp;

/* A class of its own gives the kernel a name that a profile can show. */
template <typename T, Form form, typename Out>
struct Kernel : gemm::kernel::GemmUniversal<Shapes, Loop<T, form, Out>, Store<form, Out>> {
};

/* CUTLASS's shapes and strides are tuples, in which a constant takes no room. */
template <typename To, typename From>
void lend(To *&to, From *from)
{
    static_assert(sizeof(To) == sizeof(From) && alignof(To) == alignof(From));
    to = static_cast<To *>(static_cast<void *>(from));
}

template <typename K>
typename K::Arguments arguments_for(const Problems &problems, int blocks)
{
    typename K::Arguments arguments = {};
    arguments.mode = gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape.num_groups = problems.count;
    lend(arguments.problem_shape.problem_shapes, problems.shapes);
    lend(arguments.mainloop.ptr_A, problems.left.start);
    lend(arguments.mainloop.dA, problems.left.stride);
    lend(arguments.mainloop.ptr_B, problems.right.start);
    lend(arguments.mainloop.dB, problems.right.stride);
    /* With a beta of 0 the addend is not read, but its arrays may be. */
    const Matrices &addend = problems.addend.start ? problems.addend : problems.out;
    lend(arguments.epilogue.ptr_C, addend.start);
    lend(arguments.epilogue.dC, addend.stride);
    lend(arguments.epilogue.ptr_D, problems.out.start);
    lend(arguments.epilogue.dD, problems.out.stride);
    arguments.epilogue.thread.beta = problems.addend.start ? 1 : 0;
    arguments.epilogue.thread.alpha_ptr = problems.factors;
    cute::get<2>(arguments.epilogue.thread.dAlpha) = problems.factors ? 1 : 0;
    arguments.hw_info.sm_count = blocks;
    /* The blocks at work then share a few columns of a weight, which is read only once. */
    if (problems.form != Form::reduction)
        arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongM;
    return arguments;
}

/* CUTLASS makes descriptors of tiny tensors, and its kernel turns them to each problem. Some of
 * NVIDIA's drivers wrongly set bit 85 of such a descriptor, and Blackwell may then fault near the
 * end of an allocation. Only some versions of CUTLASS clear it, and only for some drivers. */
template <typename Params>
void mend_descriptors([[maybe_unused]] Params *params)
{
#if MOE_CUTLASS_GENERATION == 100
    const auto &loop = params->mainloop;
    for (const cute::TmaDescriptor *descriptor :
         {loop.tma_load_a.get_tma_descriptor(), loop.tma_load_a_fallback.get_tma_descriptor(),
          loop.tma_load_b.get_tma_descriptor(), loop.tma_load_b_fallback.get_tma_descriptor(),
          params->epilogue.tma_load_c.get_tma_descriptor(),
          params->epilogue.tma_store_d.get_tma_descriptor()})
        const_cast<cute::TmaDescriptor *>(descriptor)->opaque[1] &= ~(uint64_t(1) << (85 - 64));
#endif
}

/* It must not overlap the kernel before it, as its scheduler reads the shapes before it waits. */
template <typename K>
cutlass::Status enqueue_kernel(const Problems &problems, int blocks, cudaStream_t stream)
{
    gemm::device::GemmUniversalAdapter<K> adapter;
    const cutlass::Status status =
        adapter.initialize(arguments_for<K>(problems, blocks), problems.workspace, stream);
    if (status != cutlass::Status::kSuccess)
        return status;
    typename K::Params params = adapter.params();
    mend_descriptors(&params);
    return adapter.run(params, stream, nullptr, /*launch_with_pdl=*/false);
}

template <typename T, typename Body>
auto with_kernel_of(Form form, bool is_wide, Body body)
{
    if (form == Form::rows)
        return body(Kernel<T, Form::rows, T>{});
    if (form == Form::rows_transposed)
        return body(Kernel<T, Form::rows_transposed, T>{});
    return is_wide ? body(Kernel<T, Form::reduction, float>{})
                   : body(Kernel<T, Form::reduction, T>{});
}

template <typename Body>
auto with_kernel(moe_dtype dtype, Form form, bool is_wide, Body body)
{
    return dtype == MOE_BF16 ? with_kernel_of<cutlass::bfloat16_t>(form, is_wide, body)
                             : with_kernel_of<cutlass::half_t>(form, is_wide, body);
}

} // namespace

template <int Generation>
int64_t CutlassGemm<Generation>::workspace_bytes(int blocks)
{
    const auto ask = [&](auto kernel) {
        using K = decltype(kernel);
        return int64_t(K::get_workspace_size(arguments_for<K>({}, blocks)));
    };
    int64_t most = with_kernel(MOE_BF16, Form::reduction, true, ask); /* fp16's are the same */
    for (const Form form : {Form::rows, Form::rows_transposed, Form::reduction})
        most = greater(most, with_kernel(MOE_BF16, form, false, ask));
    return most;
}

template <int Generation>
moe_status CutlassGemm<Generation>::run(moe_launch *launch, const Problems &problems, int blocks)
{
    const cutlass::Status status =
        with_kernel(problems.dtype, problems.form, problems.out_dtype == MOE_F32, [&](auto kernel) {
            return enqueue_kernel<decltype(kernel)>(problems, blocks, cudaStream_t(launch->stream));
        });
    if (status == cutlass::Status::kSuccess)
        return MOE_OK;
    snprintf(launch->why->text, sizeof launch->why->text, "CUTLASS's grouped GEMM: %s",
             cutlassGetStatusString(status));
    return MOE_ERROR_DEVICE;
}

template struct CutlassGemm<MOE_CUTLASS_GENERATION>;

} // namespace moe::grouped
