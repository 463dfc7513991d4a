"""Time work on a GPU or a CPU."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Row = dict[str, str | int | float | None]
# Calls of a timed function at the most, warm-up included, so that callers can leave room for its writes.
CALLS = 64


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """The median wall time, after one warm-up."""
    times = []
    for _ in range(repeats + 1):
        start = now(device)
        work()
        times.append(now(device) - start)
    return statistics.median(times[1:])


def microseconds(steps: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The median time of one step. A GPU replays them from a graph, so that Python is not timed."""

    def run() -> None:
        for step in steps:
            step()

    if device.type != "cuda":
        return seconds(run, device) / len(steps) * 1e6
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        for _ in range(4):
            graph.replay()
        event.record()
    torch.cuda.synchronize(device)
    return statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:], strict=False)) * 1e3 / 4 / len(steps)


def require_close(name: str, actual: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> float:
    """The relative error. A fast wrong answer must not become a figure."""
    error = float((actual.float() - wanted.float()).norm() / wanted.float().norm())
    if not error <= tolerance:
        raise RuntimeError(f"{name} is wrong: its relative error is {error:.3g}, above {tolerance}.")
    return error
