"""Times calls. On a GPU that means CUDA graphs, a cold L2 and, where it matters, steady power."""

import random
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tuner.measure.memory import release_idle

Call = Callable[[], Any]
Name = TypeVar("Name", bound=Hashable)

SETTLED_S, STEADY_S = 0.25, 1.2
"""Two moments in a matrix load. By the first, an H100's clock has fallen to what its power limit allows.

From 0.8 s a slower control takes it a fifth lower still. By the second that dip is over, and the clock swings
by a few percent around its lasting value.
"""
_BATCH_S = 0.02
# A chain of kernels of this length shows another process's load by taking so many times as long.
_PROBE_US, _CONTENDED_SLOWDOWN = 8000, 1.35
_FLUSH_ROW = 2048
# Behind the small L2 that they report, AMD's GPUs have a cache of up to this size.
_AMD_CACHE_BYTES = 256 << 20


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass(frozen=True)
class Replay:
    """A call as a CUDA graph. It holds the call, as the graph points into the call's tensors."""

    graph: torch.cuda.CUDAGraph
    result: Any
    call: Call

    def __call__(self) -> Any:
        self.graph.replay()
        return self.result


class Clock:
    """The timer of one device, which must be the current one."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self._random = random.Random(0)
        self._probe: tuple[Call, int] | None = None
        if self.device.type == "cuda":
            card = torch.cuda.get_device_properties(self.device)
            self._stream = torch.cuda.Stream(self.device)
            # Reading this evicts the L2 and, unlike writing, leaves no dirty lines for the timed call to
            # flush. It also outlasts the host's work for a sample, so the host stays ahead of the GPU.
            cache_bytes = _AMD_CACHE_BYTES if torch.version.hip else card.L2_cache_size
            rows = max(3 * cache_bytes, 128 << 20) // (4 * _FLUSH_ROW)
            self._flush_buffer = torch.ones(rows, _FLUSH_ROW, device=self.device)

    def time(
        self,
        calls: Mapping[Name, Call],
        *,
        rounds: int = 30,
        warm_s: float = STEADY_S,
        before: Call | None = None,
    ) -> dict[Name, list[float]]:
        """Microseconds for each call in each round, after `warm_s` under the same load.

        Every round runs the calls in a new order. `before` runs ahead of each, untimed.
        """
        captured = {name: self.capture(call) for name, call in calls.items()}
        self.warm(captured, warm_s, before)
        return self.rounds(captured, rounds, before)

    def capture(self, call: Call) -> Call:
        """The call as it is timed: on a GPU, after one eager run that loads its code, a `Replay`."""
        if self.device.type == "cpu":
            return call
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            call()
            torch.cuda.synchronize()
            release_idle(self.device)  # The allocator cannot free memory during a capture.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            try:
                result = call()
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return Replay(graph, result, call)

    def warm(self, captured: Mapping[Name, Call], seconds: float, before: Call | None = None) -> float:
        """Run rounds for this long, and at least one. Returns the seconds that a round takes."""
        start, done, count = time.perf_counter(), 0, 1
        while True:
            self.rounds(captured, count, before)
            done += count
            elapsed = time.perf_counter() - start
            if elapsed >= seconds:
                return elapsed / done
            count = max(1, int(_BATCH_S * done / elapsed))

    def rounds(
        self, captured: Mapping[Name, Call], count: int, before: Call | None = None
    ) -> dict[Name, list[float]]:
        """Microseconds for each captured call in each of `count` shuffled rounds."""
        order = [name for _ in range(count) for name in self._random.sample(list(captured), len(captured))]
        times = self.samples([captured[name] for name in order], before)
        samples: dict[Name, list[float]] = {name: [] for name in captured}
        for name, time_us in zip(order, times, strict=True):
            samples[name].append(time_us)
        return samples

    def samples(self, captured: Sequence[Call], before: Call | None = None) -> list[float]:
        """Microseconds for each captured call, run in this order with no pause between them."""
        if self.device.type == "cpu":
            return [_wall_us(call, before) for call in captured]
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in captured]
        stream = torch.cuda.current_stream()
        for _ in range(3):  # This gives the host a head start on the GPU.
            self._evict()
        for call, (start, end) in zip(captured, events, strict=True):
            if before:
                before()
            self._evict()
            start.record(stream)
            call()
            end.record(stream)
        torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in events]

    def contended(self) -> bool:
        """Whether another process is loading the GPU.

        Processes take turns of a millisecond or two. A short kernel fits into one turn, but a long chain of
        it then takes far more than the sum of its links. Unlike a list of processes, this works in a
        container, and is not misled by one that holds memory and is idle.
        """
        if self.device.type == "cpu":
            return False
        link_us = min(self.samples([self._evict] * 5))
        if self._probe is None:
            links = max(4, int(_PROBE_US / link_us))
            self._probe = self.capture(lambda: [self._evict() for _ in range(links)]), links
        chain, links = self._probe
        return all(self.samples([chain])[0] > _CONTENDED_SLOWDOWN * links * link_us for _ in range(3))

    def _evict(self) -> torch.Tensor:
        """Read the flush buffer, in more blocks than the GPU holds at once.

        Such a kernel changes the order in which later blocks are dealt to the SMs, which is worth a tenth of
        a short call's time. After a single wave, all samples would share one lucky or unlucky order.
        """
        return self._flush_buffer.sum(1)


def _wall_us(call: Call, before: Call | None) -> float:
    if before:
        before()
    start = time.perf_counter_ns()
    call()
    return max(time.perf_counter_ns() - start, 1) / 1000
