"""The error rates of `compare` on real runs in the InfiniBand lab, and its speed. It takes about 7 minutes."""

import argparse
import copy
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from labs import ROOT, Json, in_ib, pair, receiver, reports, run
from results import Table, digits, spread, write

BINARY = ROOT / "target/release/mcast-probe"
SMALL, LARGE = "2 4 2", "36 18 18"
UNPACED = "--count 1M --max-loss 100%"
CAPPED = "--rate 200k --duration 50ms --max-loss 100%"
CAP = "labctl cap h1-2 100000"
FIELDS = {"throughput": "messages_per_s", "ready": "join_to_ready_us"}


def nights(flags: str, before: list[str], count: int) -> Json:
    """Pairs of ten runs a side. Each side follows its command in `before`, and has a receiver of its own."""

    def night(command: str) -> list[Json]:
        run(command)
        with receiver(pair()[1], "--quiet-time 10ms"):
            return reports(pair()[0].probe(f"send --repeat 10 {flags}"))

    return [[night(command) for command in before] for _ in range(count)]


def regressions(sides: Json, flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, side in zip("ab", sides, strict=True):
            Path(folder, name).write_text(json.dumps(side))
        command = [str(BINARY), "compare", "a", "b", "--json", *flags]
        comparison = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False).stdout)
    return [*(row["metric"] for row in comparison["rows"] if row["verdict"] == "regressed"), *comparison["problems"]]


def level(pairs: Json, side: int, metric: str) -> tuple[float, float]:
    """The median, and the standard deviation as the median absolute deviation estimates it."""
    values = [report["deliveries"][0][FIELDS[metric]] for sides in pairs for report in sides[side]]
    middle = statistics.median(values)
    return middle, 1.4826 * statistics.median(abs(value - middle) for value in values)


def edited(pairs: Json, metric: str, change: Callable[[float], float]) -> Json:
    pairs = copy.deepcopy(pairs)
    for report in (report for sides in pairs for report in sides[1]):
        report["deliveries"][0][FIELDS[metric]] = round(change(report["deliveries"][0][FIELDS[metric]]))
    return pairs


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


def main() -> None:
    argparse.ArgumentParser(prog="scripts/bench compare", description=__doc__).parse_args()
    default = in_ib(LARGE, "compare.nights", "", ["true", "true"], 100)
    capped = in_ib(SMALL, "compare.nights", CAPPED, [CAP, CAP], 100)
    unpaced = in_ib(SMALL, "compare.nights", UNPACED, ["true", "true"], 100)
    cut = in_ib(SMALL, "compare.nights", CAPPED, [CAP, "labctl cap h1-2 80000"], 20)
    # OpenSM rewrites every table block that is in use at each join, so other groups slow it, for good.
    crowded = [in_ib(LARGE, "compare.nights", "", ["true", "labctl storm 36 --groups 4"], 1)[0] for _ in range(20)]
    rate, rate_noise = level(unpaced, 0, "throughput")
    delay = 0.2 * rate / rate_noise * level(default, 0, "ready")[1]
    no_loss = ["--tolerance", "loss=off"]
    cases = [
        ("default run, 648 hosts", "none", default, "ready", []),
        ("port capped at 100,000/s", "none", capped, "throughput", no_loss),
        ("unpaced", "none", unpaced, "throughput", no_loss),
        ("port capped at 100,000/s", "cap cut by 20%", cut, "throughput", no_loss),
        ("unpaced", "saved rates cut by 20%", edited(unpaced, "throughput", lambda x: 0.8 * x), "throughput", no_loss),
        ("default run, 648 hosts", "four more groups", crowded, "ready", []),
        ("default run, 648 hosts", "saved times raised", edited(default, "ready", lambda x: x + delay), "ready", []),
    ]
    rows = []
    for name, change, pairs, metric, flags in cases:
        found = [regressions(sides, flags) for sides in pairs]
        red = sum(bool(each) if change == "none" else metric in each for each in found)
        (before, noise), (after, _) = level(pairs, 0, metric), level(pairs, 1, metric)
        rows.append([name, change, metric, *map(digits, (before, noise, after)), f"{red} of {len(pairs)}"])
    heading = ["Runs", "Change", "Metric", "Baseline", "Noise", "Current", "Red"]
    times = speed(default[0])
    tables = [
        Table("Comparisons of ten runs a side, InfiniBand lab; rates a second, and times in µs", heading, rows),
        Table("Speed", ["Reports, a file each", "`compare`, ms"], [["1,000", spread(times, 1e3)]]),
    ]
    write("compare", tables, {"comparisons": [dict(zip(heading, row, strict=True)) for row in rows], "seconds": times})
    print(*(table.markdown() for table in tables), sep="\n")


if __name__ == "__main__":
    main()
