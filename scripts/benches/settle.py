"""How long a join takes to deliver, from 8 to 7,776 hosts and on Soft-RoCE. It takes about 15 minutes."""

import argparse
import math
from html import escape

from labs import ROOT, Json, in_guest, in_ib
from results import Table, digits, spread, write

# The lab's shape, and the receiver on its last leaf.
SUBNETS = {
    8: ("2 4 2", "h1-2"),
    648: ("36 18 18", "h35-2"),
    3888: ("108 36 36", "h107-2"),
    7776: ("216 36 36", "h215-2"),
}
CONDITIONS = {"idle": 30, "sweeping": 10, "join storm": 10, "lost MADs": 10}
RUNS = 8
ORDERS = ["receiver-last", "together"]
UNWATCHED = "switches not watched"
Reports = dict[tuple[str, str], Json]


def measure() -> Reports:
    reports: Reports = {}
    for hosts, (shape, far) in SUBNETS.items():
        cases = {name: (name, trials, "") for name, trials in CONDITIONS.items()}
        if hosts == 648:
            cases["sweeping"] = ("sweeping", 30, "")
            cases |= {f"{name}, {UNWATCHED}": (name, 30, "--no-switches") for name in ("idle", "sweeping")}
            cases |= {f"idle, {order}": ("idle", 30, f"--order {order}") for order in ORDERS}
        for name, case in cases.items():
            print(f"{hosts:,} hosts, {name}", flush=True)
            # A lab for each, since a storm's groups would slow the next.
            reports[f"{hosts:,} hosts", name] = in_ib(shape, "trials.on_infiniband", hosts, far, *case)
    prompt, slow = in_guest("trials.on_roce", 20, "1500ms")
    return reports | {("Soft-RoCE", "prompt switch"): prompt, ("Soft-RoCE", "switch 1.5 s late"): slow}


def table(reports: Reports) -> Table:
    rows = []
    for name, report in reports.items():
        settle = report["settle"]
        phases = {times["phase"]: times for times in settle["phases"]}
        wanted = [(phase, "p50_us") for phase in ("join", "sa_visible", "programmed", "first_delivery")]
        times = [
            phases.get(phase, {}).get(key)
            for phase, key in [*wanted, ("first_delivery", "max_us"), ("leave", "p50_us")]
        ]
        lossy = {sleep["sleep_us"]: sleep["lossy_trials"] for sleep in settle["sleeps"]}
        counts = [len(settle["trials"]), lossy[0], settle["lossy_after_sa"], lossy[3_000_000]]
        cells = ["-" if time is None else digits(time / 1000) for time in times]
        rows.append([*name, *cells, *("-" if count is None else str(count) for count in counts)])
    heading = ["Lab", "Condition", "Join", "Listed", "Programmed", "Delivered", "Delivered, worst", "Flow after leave"]
    heading += ["Trials", "Lossy with no wait", "after the SA", "after 3 s"]
    return Table("Median ms of each phase, and trials that would have lost messages", heading, rows)


def plot(shown: dict[str, list[int]]) -> str:
    """Each trial's first delivery on a logarithmic axis, against mckey's three seconds."""
    left, width, step = 215, 520, 19
    bottom = 30 + step * len(shown)

    def x(micros: float) -> float:
        return round(left + width * (math.log10(max(micros, 10)) - 1) / 7, 1)

    def text(at: float, y: float, words: str, anchor: str, colour: str = "#222") -> str:
        return f'<text x="{at}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'

    def line(micros: float, colour: str) -> str:
        return f'<line x1="{x(micros)}" x2="{x(micros)}" y1="24" y2="{bottom}" stroke="{colour}"/>'

    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    for decade, label in enumerate(["10 µs", "100 µs", "1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"], 1):
        parts += [line(10**decade, "#ddd"), text(x(10**decade), bottom + 16, label, "middle")]
    parts += [line(3e6, "#c22"), text(x(3e6), 17, "mckey's sleep(3)", "middle", "#c22")]
    for row, (name, times) in enumerate(shown.items()):
        y = 40 + step * row
        parts.append(text(left - 10, y + 4, name, "end"))
        for micros in times:
            colour = "#c22" if micros > 3e6 else "#16a"
            parts.append(f'<circle cx="{x(micros)}" cy="{y}" r="4" fill="{colour}" fill-opacity=".45"/>')
    caption = "From the last join to the first delivery; a dot for each trial. Real OpenSM, simulated switches."
    parts.append(text(left + width / 2, bottom + 36, caption, "middle"))
    size = f'width="{left + width + 30}" height="{bottom + 46}" font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"


def as_a_sweep_begins() -> tuple[Json, Table]:
    sends = {
        hosts: [in_ib(shape, "trials.send_as_a_sweep_begins", far) for _ in range(RUNS)]
        for hosts, (shape, far) in SUBNETS.items()
        if hosts > 8
    }
    rows = [
        [
            f"{hosts:,}",
            "`mcast-probe send`",
            f"{sum(lost == 0 for lost, _ in runs)} of {RUNS}",
            spread([ready for _, ready in runs], 1e-3),
        ]
        for hosts, runs in sends.items()
    ]
    shape, far = SUBNETS[7776]
    for name, case in {
        "": (True, False),
        " without its sleep": (False, False),
        ", with lost MADs": (True, True),
    }.items():
        passed = in_ib(shape, "trials.mckey_as_a_sweep_begins", far, RUNS, *case)
        rows.append(["7,776", f"`mckey`{name}", f"{passed} of {RUNS}", "-"])
    heading = ["Hosts", "Program", "Runs that lost nothing", "Join-to-ready, ms"]
    return sends, Table("A sender that starts as a heavy sweep begins", heading, rows)


def main() -> None:
    argparse.ArgumentParser(prog="scripts/bench settle", description=__doc__).parse_args()
    reports = measure()
    sends, race = as_a_sweep_begins()
    trials = {", ".join(name): report["settle"] for name, report in reports.items()}
    write("settle", [table(reports), race], {"trials": trials, "as_a_sweep_begins": sends})

    dots = {}
    for (lab, condition), report in reports.items():
        if "," not in condition:
            times = [trial["first_delivery_us"] for trial in report["settle"]["trials"]]
            dots[f"{lab}, {condition}"] = [
                report["settle"]["trial_timeout_us"] if time is None else time for time in times
            ]
        for hosts, runs in sends.items():
            if (lab, condition) == (f"{hosts:,} hosts", "sweeping"):
                dots[f"{lab}, as a sweep begins"] = [ready for _, ready in runs]
    (ROOT / "results/settle.svg").write_text(plot(dots))
    print(table(reports).markdown(), race.markdown(), sep="\n")


if __name__ == "__main__":
    main()
