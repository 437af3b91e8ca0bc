"""How everything is checked and timed."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

Job = Callable[[], object]
Row = dict[str, str | float]

ROUNDS = 15
WARM_UP = 2
ROUTINGS = 16
FP8_ARITHMETIC_ERROR = 6e-2  # the most that is allowed where activations are quantised


def in_turns(jobs: Mapping[str, Job]) -> dict[str, float]:
    """Each job's median time in ms. Taking turns gives them all the same clock and temperature."""
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in jobs}
    for _ in range(WARM_UP + ROUNDS):
        for name, job in jobs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            job()
            end.record()
            spans[name].append((start, end))
    torch.cuda.current_stream().synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs[WARM_UP:])
        for name, pairs in spans.items()
    }


def replayed(
    jobs: Mapping[str, Callable[[int], object]], routings: int = ROUTINGS
) -> dict[str, float]:
    """Each job's time in µs, from a graph of job(0) to job(routings - 1)."""
    graphs = {}
    for name, job in jobs.items():
        job(0)
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for routing in range(routings):
                job(routing)
    times = in_turns({name: graph.replay for name, graph in graphs.items()})
    return {name: 1000 * ms / routings for name, ms in times.items()}


def on_the_host(jobs: Mapping[str, Job], calls: int = 500) -> dict[str, float]:
    """Each job's time in µs when Python calls it again and again."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            start = time.perf_counter()
            for _ in range(calls):
                job()
            torch.cuda.synchronize()
            times[name].append(1e6 * (time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def peak_mib(job: Job) -> float:
    """The most memory that a job holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def error_of(result: Tensor, expected: Tensor) -> float:
    norm = torch.linalg.vector_norm
    wide = torch.float64 if expected.dtype == torch.float64 else torch.float32
    return float(norm(result.detach() - expected, dtype=wide) / norm(expected, dtype=wide))


def require_close(
    what: str, results: Iterable[Tensor], expected: Sequence[Tensor], limit: float | None = None
) -> None:
    """Refuses to time a wrong answer. The peer rounds too, so the test suite is the finer check."""
    if limit is None:  # the first has the type computed in
        limit = 2e-2 if expected[0].element_size() == 2 else 1e-4
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        error = error_of(result, wanted.detach())
        if not error < limit:
            raise SystemExit(f"{what}: result {index} is {error:.1e} from the peer's")
