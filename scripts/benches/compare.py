"""The error rates of `compare` on real runs in the InfiniBand lab, and its speed. It takes about 12 minutes."""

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
UNPACED = "--count 1M --max-loss 100%"
CAPPED = "--rate 200k --duration 50ms --max-loss 100%"
CAP = "labctl cap h1-2 100000"
CUT = 0.2
COMPARISONS = 100
FIELDS = {"throughput": "messages_per_s", "ready": "join_to_ready_us"}


def night(flags: str, adapter: str = "") -> list[Json]:
    """Ten runs, against a receiver of their own."""
    with receiver(pair()[1], "--quiet-time 10ms"):
        return reports(ib_host("h0-1", adapter).probe(f"send --repeat 10 {flags}"))


def values(side: list[Json], metric: str) -> list[float]:
    return [report["deliveries"][0][FIELDS[metric]] for report in side]


def nights(flags: str, before: list[str], count: int) -> Json:
    """Pairs of nights. Each follows its command in `before`."""

    def after(command: str) -> list[Json]:
        run(command)
        return night(flags)

    return [[after(command) for command in before] for _ in range(count)]


def unpaced_nights(slowed: bool) -> Json:
    """Pairs in which the cores stayed put, and those in which the hypervisor changed the lab."""
    steady: Json = []
    moved: Json = []
    while len(steady) < COMPARISONS:
        first_place, baseline = cores.placed(lambda: night(UNPACED))
        sent = statistics.median(report["sent"]["messages_per_s"] for report in baseline)
        cost_ns = 1e9 / ((1 - CUT) * statistics.median(values(baseline, "throughput"))) - 1e9 / sent
        second_place, current = cores.placed(partial(night, UNPACED, f"--send-cost {cost_ns}" if slowed else ""))
        (steady if first_place == second_place != cores.MOVED else moved).append([baseline, current])
    return steady, moved


def slowed_joins(rise_us: float) -> Json:
    """Short trials find the delay in each switch that makes join-to-ready rise by this much."""

    def pairs(delay_us: float, count: int) -> Json:
        return nights("", ["labctl slow-tables 0s", f"labctl slow-tables {round(delay_us)}us"], count)

    low, high = 0.0, 2 * rise_us
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (middle, high) if Case("", "", pairs(middle, 4), "ready").change() < rise_us else (low, middle)
    return pairs(low, COMPARISONS)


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
        """The standard deviation within a baseline, from the distance between the quartiles."""
        deviations = [self.beyond(value, side) for side, _ in self.pairs for value in values(side, self.metric)]
        lower, _, upper = statistics.quantiles(deviations)
        return (upper - lower) / 1.349

    def row(self) -> list[str]:
        """An unchanged lab is red for any reason at all, and a changed one only for its metric."""
        flags, unit = ([], " µs") if self.metric == "ready" else (["--tolerance", "loss=off"], "%")
        found = [regressions(sides, flags) for sides in self.pairs]
        red = sum(bool(each) if self.cause.startswith("none") else self.metric in each for each in found)
        baseline = digits(statistics.median(self.median(side) for side, _ in self.pairs))
        figures = [baseline, digits(self.noise()) + unit, digits(self.change()) + unit]
        return [self.runs, self.cause, self.metric, *figures, f"{red} of {len(self.pairs)}"]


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

    def unpaced(cause: str, pairs: Json) -> Case:
        return Case("unpaced", cause, pairs, "throughput")

    unchanged = default("none", in_ib(LARGE, "compare.nights", "", ["true", "true"], COMPARISONS))
    steady, moved = in_ib(SMALL, "compare.unpaced_nights", False)
    slowed, _ = in_ib(SMALL, "compare.unpaced_nights", True)
    margin = 100 * CUT / unpaced("", steady).noise()
    # OpenSM rewrites every table block that is in use at each join, so other groups slow it, for good.
    crowded = [in_ib(LARGE, "compare.nights", "", ["true", "labctl storm 36 --groups 4"], 1)[0] for _ in range(20)]
    return [
        unchanged,
        capped("none", CAP, COMPARISONS),
        unpaced("none", steady),
        unpaced("none, but the cores were moved", moved),
        capped("cap cut by 20%", f"labctl cap h1-2 {round(100_000 * (1 - CUT))}", 20),
        unpaced("a slower driver", slowed),
        default("slower switches", in_ib(LARGE, "compare.slowed_joins", margin * unchanged.noise())),
        default("four more groups", crowded),
    ]


def main() -> None:
    argparse.ArgumentParser(prog="scripts/bench compare", description=__doc__).parse_args()
    measured = [case for case in cases() if case.pairs]
    heading = ["Runs", "What changed", "Metric", "Baseline", "Noise", "Change", "Red"]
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
