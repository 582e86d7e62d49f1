"""The error rates of `compare` on real runs in the InfiniBand lab, and its speed. It takes about 20 minutes."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cores
from labs import ROOT, Json, ib_host, in_ib, pair, receiver, reports, run
from results import Table, digits, spread, write

BINARY = ROOT / "target/release/mcast-probe"
SMALL, LARGE = "2 4 2", "36 18 18"
# Flags for `send` and for `recv`. The first is how docs/compare.md says to watch throughput.
PINNED = ["--duration 100ms --cpus 0", "--cpus 1"]
BRIEF = ["--count 1M", ""]
CAPPED = "--rate 200k --count 10k --max-loss 70%"
CAP = "labctl cap h1-2 100000"
WIDER = "throughput=10%"
CUT = 0.2
COMPARISONS = 100
FIELDS = {"throughput": "messages_per_s", "ready": "join_to_ready_us"}


def night(flags: str, recv_flags: str = "", adapter: str = "") -> list[Json]:
    """Ten runs, against a receiver of their own."""
    with receiver(pair()[1], f"--quiet-time 10ms {recv_flags}"):
        return reports(ib_host("h0-1", adapter).probe(f"send --repeat 10 {flags}"))


def values(side: list[Json], metric: str) -> list[float]:
    return [report["deliveries"][0][FIELDS[metric]] for report in side]


def nights(flags: str, before: list[str], count: int) -> Json:
    """Pairs of nights. Each follows its command in `before`."""

    def after(command: str) -> list[Json]:
        run(command)
        return night(flags)

    return [[after(command) for command in before] for _ in range(count)]


def unpaced_nights(flags: list[str], slowed: bool) -> Json:
    """Pairs in which the cores stayed put, and those in which the hypervisor changed the lab."""

    def each_ns(side: list[Json]) -> float:
        return 1e9 / statistics.median(values(side, "throughput"))

    steady: Json = []
    moved: Json = []
    # A send takes longer by its added cost and by a little more, which earlier pairs tell.
    overheads_ns = [0.0]
    while len(steady) < COMPARISONS:
        first_place, baseline = cores.placed(partial(night, *flags))
        cost_ns = max(0.0, each_ns(baseline) * CUT / (1 - CUT) - statistics.median(overheads_ns))
        adapter = f"--send-cost {cost_ns}" if slowed else ""
        second_place, current = cores.placed(partial(night, flags[0], flags[1], adapter))
        if first_place == second_place != cores.MOVED:
            steady.append([baseline, current])
            overheads_ns.append(each_ns(current) - each_ns(baseline) - cost_ns)
        else:
            moved.append([baseline, current])
    return steady, moved


def regressions(sides: Json, flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, side in zip("ab", sides, strict=True):
            Path(folder, name).write_text(json.dumps(side))
        command = [str(BINARY), "compare", "a", "b", "--json", *flags]
        comparison = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False).stdout)
    return [*(row["metric"] for row in comparison["rows"] if row["verdict"] == "regressed"), *comparison["problems"]]


@dataclass
class Case:
    """Changes and noise are in percent for rates, and in microseconds for times."""

    runs: str
    cause: str
    pairs: Json
    metric: str

    def median(self, side: list[Json]) -> float:
        return statistics.median(values(side, self.metric))

    def beyond(self, value: float, baseline: list[Json]) -> float:
        middle = self.median(baseline)
        return value - middle if self.metric == "ready" else 100 * (value / middle - 1)

    def change(self) -> float:
        return statistics.median(self.beyond(self.median(current), baseline) for baseline, current in self.pairs)

    def noise(self) -> float:
        """The standard deviation within a typical baseline."""
        deviations = ([self.beyond(value, side) for value in values(side, self.metric)] for side, _ in self.pairs)
        return statistics.median(map(statistics.stdev, deviations))

    def red(self, tolerances: str) -> str:
        """An unchanged lab is red for any reason at all, and a changed one only for its metric."""
        found = [regressions(sides, ["--tolerance", tolerances] if tolerances else []) for sides in self.pairs]
        red = sum(bool(each) if self.cause.startswith("none") else self.metric in each for each in found)
        return f"{red} of {len(self.pairs)}"

    def row(self) -> list[str]:
        is_time = self.metric == "ready"
        baseline, unit = statistics.median(self.median(side) for side, _ in self.pairs), " µs" if is_time else "%"
        figures = [digits(baseline), f"{self.noise():,.1f}{unit}", f"{self.change():+,.1f}{unit}"]
        wider = self.red(WIDER) if self.runs.startswith("unpaced") else ""
        return [
            self.runs,
            self.cause,
            self.metric,
            *figures,
            self.red("loss=off" if "capped" in self.runs else ""),
            wider,
        ]


def speed(sides: Json) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        for name, side in zip("ab", sides, strict=True):
            Path(folder, name).mkdir()
            for number in range(500):
                report = {**side[number % len(side)], "run_id": f"{name}{number}", "series": None}
                Path(folder, name, f"{number}.json").write_text(json.dumps(report, indent=2))
        times = []
        for _ in range(7):
            start = time.perf_counter()
            done = subprocess.run([BINARY, "compare", "a", "b"], cwd=folder, capture_output=True, check=False)
            times.append(time.perf_counter() - start)
            assert b"500 baseline runs" in done.stdout, done
        return times


def cases() -> list[Case]:
    def default(cause: str, pairs: Json) -> Case:
        return Case("default, 648 hosts", cause, pairs, "ready")

    def capped(cause: str, second_cap: str, count: int) -> Case:
        pairs = in_ib(SMALL, "compare.nights", CAPPED, [CAP, second_cap], count)
        return Case("port capped at 100,000/s", cause, pairs, "throughput")

    def unpaced(runs: str, flags: list[str]) -> list[Case]:
        steady, moved = in_ib(SMALL, "compare.unpaced_nights", flags, False)
        slowed, _ = in_ib(SMALL, "compare.unpaced_nights", flags, True)
        causes = {"none": steady, "none, but the cores were moved": moved, "a slower driver": slowed}
        return [Case(runs, cause, pairs, "throughput") for cause, pairs in causes.items()]

    def joins(command: str, count: int) -> Json:
        return in_ib(LARGE, "compare.nights", "", ["labctl slow-tables 0s", command], count)

    unchanged = default("none", joins("true", COMPARISONS))
    pinned = unpaced("unpaced for 100 ms, pinned", PINNED)
    # As many times the joins' noise as the cut is of the rate's.
    delay_us = round(unchanged.noise() * 100 * CUT / pinned[0].noise())
    return [
        unchanged,
        default(f"switches {delay_us} µs slower", joins(f"labctl slow-tables {delay_us}us", COMPARISONS)),
        # OpenSM rewrites every table block that is in use at each join, so other groups slow it, for good.
        default("four more groups", [joins("labctl storm 36 --groups 4", 1)[0] for _ in range(20)]),
        capped("none", CAP, COMPARISONS),
        capped("cap cut by 20%", f"labctl cap h1-2 {round(100_000 * (1 - CUT))}", 20),
        *pinned,
        *unpaced("unpaced, 1M messages", BRIEF),
    ]


def main() -> None:
    argparse.ArgumentParser(prog="scripts/bench compare", description=__doc__).parse_args()
    measured = [case for case in cases() if case.pairs]
    heading = ["Runs", "What changed", "Metric", "Baseline", "Noise", "Change", "Red", f"With `{WIDER}`"]
    rows, times = [case.row() for case in measured], speed(measured[0].pairs[0])
    tables = [
        Table("Comparisons of ten runs a side, InfiniBand lab; rates a second, and times in µs", heading, rows),
        Table("Speed", ["Reports, a file each", "`compare`, ms"], [["1,000", spread(times, 1e3)]]),
    ]
    comparisons = [
        dict(zip(heading, row, strict=True))
        | {
            "values": [
                [[round(value) for value in values(side, case.metric)] for side in sides] for sides in case.pairs
            ]
        }
        for case, row in zip(measured, rows, strict=True)
    ]
    write("compare", tables, {"comparisons": comparisons, "seconds": times})
    print(*(table.markdown() for table in tables), sep="\n")


if __name__ == "__main__":
    main()
