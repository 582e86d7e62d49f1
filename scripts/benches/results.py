"""Writes a study's tables to results/."""

import json
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from labs import ROOT, Json


@dataclass
class Table:
    title: str
    heading: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.heading, ["---"] * len(self.heading), *self.rows]
        return f"## {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def digits(value: float) -> str:
    """Three significant digits."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}" if value else "0"


def spread(values: Sequence[float], scale: float = 1) -> str:
    """The median, then the lowest and the highest."""
    middle, low, high = (digits(pick(values) * scale) for pick in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def ratio(first: Sequence[float], second: Sequence[float]) -> str:
    return digits(statistics.median(first) / statistics.median(second))


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    query = ["dpkg-query", "-Wf", "${Package} ${Version}, ", "opensm", "rdmacm-utils", "perftest", "qemu-system-x86"]
    return f"{os.cpu_count()} cores of {model}; {subprocess.check_output(query, text=True).rstrip(', ')}"


def write(study: str, tables: Sequence[Table], measured: Json) -> None:
    date = time.strftime("%Y-%m-%d")
    heading = (
        f"# `scripts/bench {study}`\n\nMeasured on {date}, on {machine()}. No figure is an adapter's. "
        f"A cell with brackets is a median, then the lowest and the highest. {study}.json has every value.\n"
    )
    (ROOT / f"results/{study}.md").write_text("\n".join([heading, *(table.markdown() for table in tables)]))
    record = {"date": date, "machine": machine(), "measured": measured}
    (ROOT / f"results/{study}.json").write_text(json.dumps(record) + "\n")
