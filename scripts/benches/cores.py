"""Whether this machine's first two cores share a cache just now.

The InfiniBand lab hands each packet from one core to another. A hypervisor moves virtual cores every few seconds, and
the lab's rates then change severalfold for every tool, so runs are compared only within one placement.
"""

import mmap
import os
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")
NEAR, FAR, MOVED = "near", "far", "moved"
# Python's own loop included. Cores with a common cache take about 170 ns, and others about 380.
NEAR_NS = 280
LAPS, TRIPS = 9, 250


def round_trip_ns() -> float:
    """How long two processes, each on a core of its own, take to pass a byte to and fro."""
    allowed = os.sched_getaffinity(0)
    here, there = sorted(allowed)[:2]
    with mmap.mmap(-1, 1) as cell:
        if (child := os.fork()) == 0:
            os.sched_setaffinity(0, {there})
            for _ in range(LAPS * TRIPS):
                while not cell[0]:
                    pass
                cell[0] = 0
            os._exit(0)
        os.sched_setaffinity(0, {here})
        laps = []
        for _ in range(LAPS):
            start = time.perf_counter_ns()
            for _ in range(TRIPS):
                cell[0] = 1
                while cell[0]:
                    pass
            laps.append((time.perf_counter_ns() - start) / TRIPS)
        os.waitpid(child, 0)
    os.sched_setaffinity(0, allowed)
    return statistics.median(laps)


def placement() -> str:
    return NEAR if round_trip_ns() < NEAR_NS else FAR


def placed(measure: Callable[[], Value]) -> tuple[str, Value]:
    """Where the cores were before and after the measurement, and its result."""
    before, value, after = placement(), measure(), placement()
    return before if before == after else MOVED, value
