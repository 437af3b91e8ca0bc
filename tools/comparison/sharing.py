"""A training step as it is really run: beside another stream, and adding to its gradients."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import libmoe

from .timing import Job, Row, in_turns, require_close
from .workload import MODELS, draw, training

# Each block takes the room of one of NCCL's, and sleeps until it is told to stop, or for 20 s.
HOLD = """extern "C" __global__ void hold(volatile int *stop) {
    for (int i = 0; i < 10000000 && !*stop; i++) __nanosleep(2000);
}"""
HELD_THREADS, HELD_BYTES = 512, 100_000


@contextmanager
def holding(multiprocessors: int) -> Iterator[None]:
    import cupy  # type: ignore[import-not-found]

    kernel = cupy.RawKernel(HOLD, "hold")
    kernel.max_dynamic_shared_size_bytes = HELD_BYTES
    stop = torch.ones(1, dtype=torch.int32, device="cuda").fill_(0)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        kernel((multiprocessors,), (HELD_THREADS,), (stop.data_ptr(),), shared_mem=HELD_BYTES)
    try:
        yield
    finally:
        stop.fill_(1)


def shared(name: str, compiles: bool) -> Iterator[Row]:
    """A bf16 training step over a plain one on an idle card. It needs CuPy"""
    operands = draw(MODELS[name])
    d_y = torch.randn_like(operands.x)
    step = training(libmoe.experts, operands, d_y)
    expected = step()

    def accumulating(dtype: torch.dtype) -> Job:
        gate_up, down = (torch.zeros_like(weight, dtype=dtype) for weight in operands[3:])

        def job() -> None:
            operands.x.grad = operands.weights.grad = None
            libmoe.experts(*operands, accumulate_into=(gate_up, down)).backward(d_y)

        job()
        require_close(name, [gate_up, down], expected[3:])
        return job

    def is_unchanged() -> bool:
        return all(map(torch.equal, step(), expected))

    # A kernel's first use loads it, which may wait for the sleeping blocks.
    if not is_unchanged():
        raise SystemExit(f"{name}: a second step gave other bits")

    def slowing(count: int) -> float:
        alone = in_turns({"step": step})["step"]
        with holding(count):
            if not is_unchanged():
                raise SystemExit(f"{name}: a shared card changed the result")
            return in_turns({"step": step})["step"] / alone

    # The two cannot take turns step by step, and the clock falls as the card warms.
    row: Row = {
        f"{count} multiprocessors held": statistics.median(slowing(count) for _ in range(5))
        for count in (4, 16)
    }
    sums = {"into bf16": accumulating(torch.bfloat16), "into fp32": accumulating(torch.float32)}
    times = in_turns({"step": step, **sums})
    yield row | {f"accumulating {way}": times[way] / times["step"] for way in sums}
