"""mcast-probe beside mckey and perftest, in both labs. It takes about 12 minutes. docs/performance.md has the method."""

import argparse
import statistics
import subprocess
from collections.abc import Callable

from labs import ROOT, Json, in_guest, in_ib
from results import Table, digits, ratio, spread, write

SMALL, WIDE, LARGE = "2 4 2", "9 8 2", "36 18 18"
IB_SIZES, GUEST_SIZES = [64, 300, 1111, 2048], [64, 300, 1024]
Part = tuple[Json, Table]


def column(runs: list[list[float]], index: int) -> list[float]:
    return [run[index] for run in runs]


def start() -> Part:
    measured = {
        "InfiniBand": in_ib(SMALL, "timings.start_to_exit", 5),
        "Soft-RoCE, Linux 6.1": in_guest("timings.start_to_exit", 5),
        "Soft-RoCE, Linux 6.12": in_guest("timings.start_to_exit", 5, kernel="6.12"),
    }
    rows = [
        [lab, spread(column(runs, 0), 1e3), spread(column(runs, 1), 1e3), ratio(column(runs, 0), column(runs, 1))]
        for lab, runs in measured.items()
    ]
    return measured, Table("Start to exit, ms", ["Lab", "`mckey -s`", "`send`", "Times faster"], rows)


def reaction() -> Part:
    measured = {
        name: in_ib(LARGE, "timings.after_the_last_switch", name == "Sweeping", 30) for name in ("Idle", "Sweeping")
    }
    rows = [[name, spread(column(runs, 0), 1e3), spread(column(runs, 1), 1e3)] for name, runs in measured.items()]
    heading = ["OpenSM", "Join to first message", "Last switch to first message"]
    return measured, Table("Readiness in the InfiniBand lab with 648 hosts, ms", heading, rows)


def rate_table(title: str, measured: Json, sides: dict[str, int], scale: float) -> Table:
    rows = []
    for size, row in measured.items():
        for name, side in sides.items():
            default, best, ours = (column(row[key], side) for key in ("default", "best", "ours"))
            rates = [spread(values, scale) for values in (default, best, ours)]
            rows.append([size, name, *rates, ratio(ours, default), ratio(ours, best), f"`{row['best_flags']}`"])
    heading = ["Bytes", "Side", "perftest", "At its best", "mcast-probe", "× perftest", "× best", "Best flags"]
    return Table(title, heading, rows)


def discarding() -> Part:
    measured = in_ib(SMALL, "rates.side_by_side", IB_SIZES, True, 1, 5)
    table = rate_table("Millions of messages a second, discarding adapter", measured, {"sent": 0}, 1e-6)
    table.heading += ["`--qps 2`", "× one thread", "× best", "perftest at its best, inline"]
    for cells, row in zip(table.rows, measured.values(), strict=True):
        two = column(row["two_qps"], 0)
        cells += [spread(two, 1e-6), ratio(two, column(row["ours"], 0)), ratio(two, column(row["best"], 0))]
        cells.append(spread(column(row["inline"], 0), 1e-6) if "inline" in row else "")
    return measured, table


def delivering() -> Part:
    measured = in_ib(SMALL, "rates.side_by_side", IB_SIZES, False, 1, 5)
    return measured, rate_table(
        "Millions of messages a second, InfiniBand lab", measured, {"sent": 0, "received": 1}, 1e-6
    )


def guest() -> Part:
    measured = in_guest("rates.side_by_side", GUEST_SIZES, False, 1, 5)
    title = "Thousands of messages a second, Soft-RoCE on Linux 6.1"
    table = rate_table(title, measured, {"received": 1}, 1e-3)
    table.heading += ["`--send-only`", "× perftest", "× best"]
    for cells, row in zip(table.rows, measured.values(), strict=True):
        rates = column(row["send_only"], 1)
        cells += [spread(rates, 1e-3), *(ratio(rates, column(row[peer], 1)) for peer in ("default", "best"))]
    return measured, table


def instructions() -> Part:
    measured = in_ib(SMALL, "rates.instructions", [64, 300, 2048])
    rows = []
    for size, row in measured.items():
        for side in ("sending", "receiving"):
            theirs, ours = row[f"perftest {side}"], row[f"ours {side}"]
            rows.append([size, side, *map(digits, [theirs[0], ours[0], ours[0] / theirs[0], theirs[1], ours[1]])])
    heading = ["Bytes", "Side", "perftest", "mcast-probe", "Ratio", "Adapter, for perftest", "Adapter, for mcast-probe"]
    return measured, Table("Instructions a message, InfiniBand lab", heading, rows)


def checking() -> Part:
    output = subprocess.check_output(
        ["cargo", "bench", "--quiet", "--workspace", "--bench", "check"], cwd=ROOT, text=True
    )
    measured = [[float(word) for word in line.split()] for line in output.splitlines()]
    rows = [[f"{size:.0f}", digits(check), digits(read), digits(size / check)] for size, check, read in measured]
    heading = ["Bytes", "Checking, ns", "Reading a byte of each cache line, ns", "Checked, GB/s"]
    return measured, Table("The cost of checking a message, with no adapter", heading, rows)


def growth() -> Part:
    cases = {f"--receivers {count}": (count, "", "", 0) for count in (1, 16, 32, 64)}
    for groups in (f"--groups {count}" for count in (1, 64, 128, 256)):
        cases[groups] = (1, groups, f"{groups} --count 8", 0)
    for count in ("--count 5M", "--count 100M"):
        cases[f"{count}, 1% loss"] = (1, "", f"{count} --size 64 --max-loss 100%", 1)
    measured = {name: [in_ib(WIDE, "timings.one_run", *case) for _ in range(3)] for name, case in cases.items()}
    scales = {
        "seconds": 1e3,
        "sender_mib": 1,
        "receiver_mib": 1,
        "sent_per_s": 1e-6,
        "received_per_s": 1e-6,
        "lost_percent": 1,
    }
    rows = [
        [f"`{name}`", *(digits(statistics.median(run[key] for run in runs) * scale) for key, scale in scales.items())]
        for name, runs in measured.items()
    ]
    heading = ["Run", "ms", "Sender, MiB", "Receiver, MiB", "Sent, M/s", "Received, M/s", "Lost, %"]
    return measured, Table("Time and peak memory, InfiniBand lab", heading, rows)


def pacing() -> Part:
    measured = in_ib(SMALL, "timings.pacing")
    rows = [[f"{int(rate):,}", f"{got:,.2f}", f"{100 * (got / int(rate) - 1):+.3f}"] for rate, got in measured.items()]
    return measured, Table("`--rate`, InfiniBand lab", ["Asked", "Received", "Error, %"], rows)


def latency() -> Part:
    measured = {
        "InfiniBand": in_ib(SMALL, "timings.latency", ["10k", "1M"]),
        "Soft-RoCE": in_guest("timings.latency", ["1k"]),
    }
    rows = [
        [lab, rate, f"{row['answered']:,}", *(digits(row[f"{key}_us"]) for key in ("p50", "p99", "p9999"))]
        for lab, rates in measured.items()
        for rate, row in rates.items()
    ]
    return measured, Table("Round trips under load, µs", ["Lab", "`--rate`", "Echoes", "p50", "p99", "p99.99"], rows)


def commands() -> Part:
    measured = in_ib(f"--congestion-control {WIDE}", "timings.commands", 7)
    rows = []
    for name, runs in measured.items():
        ours, peer = column(runs, 0), column(runs, 1)
        rows.append(
            [f"`{name}`", spread(ours, 1e3), *([spread(peer, 1e3), ratio(peer, ours)] if peer[0] else ["", ""])]
        )
    return measured, Table(
        "Other commands, InfiniBand lab, ms", ["Command", "mcast-probe", "Its peer", "Times faster"], rows
    )


PARTS: list[Callable[[], Part]] = [
    start, reaction, discarding, delivering, guest, instructions, checking, growth, pacing, latency, commands,
]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench speed", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[part.__name__ for part in PARTS], help="print these, and save nothing"
    )
    only = parser.parse_args().only
    measured, tables = {}, []
    for part in PARTS:
        if not only or part.__name__ in only:
            measured[part.__name__], table = part()
            tables.append(table)
            print(table.markdown(), flush=True)
    if not only:
        write("speed", tables, measured)


if __name__ == "__main__":
    main()
