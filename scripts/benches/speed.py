"""mcast-probe beside mckey and perftest, in both labs. It takes about 18 minutes. docs/performance.md has the method."""

import argparse
import itertools
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable

import cores
from labs import ROOT, Json, in_guest, in_ib
from results import Table, digits, ratio, spread, write

SMALL, WIDE, LARGE = "2 4 2", "9 8 2", "36 18 18"
IB_SIZES, GUEST_SIZES = [64, 300, 1111, 2048], [64, 300, 1024]
SENT, RECEIVED = 0, 1
RATE_HEADING = ["perftest", "At its best", "Its flags", "mcast-probe", "× perftest", "× best"]
FEWEST_RUNS = 2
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


def rate_cells(row: Json, side: int, scale: float) -> list[str]:
    """Under RATE_HEADING, and then for a variant of ours if there is one."""
    theirs, ours = ({flags: column(runs, side) for flags, runs in row[tool].items()} for tool in ("perftest", "ours"))
    flags = max(theirs, key=lambda each: statistics.median(theirs[each]))
    default, best, plain = theirs[""], theirs[flags], ours.pop("")
    cells = [spread(default, scale), spread(best, scale), f"`{flags}`" if flags else "none"]
    cells += [spread(plain, scale), ratio(plain, default), ratio(plain, best)]
    for variant in ours.values():
        cells += [spread(variant, scale), ratio(variant, plain), ratio(variant, best)]
    return cells


def discarding() -> Part:
    measured = in_ib(SMALL, "rates.side_by_side", IB_SIZES, True, 7)
    rows = [[size, *rate_cells(row, SENT, 1e-6)] for size, row in measured.items()]
    heading = ["Bytes", *RATE_HEADING, "`--qps 2`", "× one thread", "× best"]
    return measured, Table("Millions of messages sent a second, discarding adapter", heading, rows)


def delivering() -> Part:
    measured = in_ib(SMALL, "rates.side_by_side", IB_SIZES, False, 15)
    rows = []
    for placement, (size, row) in itertools.product((cores.NEAR, cores.FAR), measured.items()):
        there = {
            tool: {flags: [run for run in runs if run[-1] == placement] for flags, runs in variants.items()}
            for tool, variants in row.items()
        }
        if (fewest := min(len(runs) for variants in there.values() for runs in variants.values())) >= FEWEST_RUNS:
            plain, open_loop = (column(runs, RECEIVED) for runs in there["ours"].values())
            cells = rate_cells(there, RECEIVED, 1e-6)[: len(RATE_HEADING) + 1]
            rows.append([placement, size, str(fewest), *cells, ratio(plain, open_loop)])
    heading = ["Cores", "Bytes", "Runs, at least", *RATE_HEADING, "`--open-loop`", "mcast-probe, × that"]
    return measured, Table("Millions of messages received a second, InfiniBand lab", heading, rows)


def guest() -> Part:
    measured = in_guest("rates.side_by_side", GUEST_SIZES, False, 5)
    rows = [[size, *rate_cells(row, RECEIVED, 1e-3)] for size, row in measured.items()]
    heading = ["Bytes", *RATE_HEADING, "`--send-only`", "× a member", "× best"]
    return measured, Table("Thousands of messages received a second, Soft-RoCE on Linux 6.1", heading, rows)


def profile() -> Part:
    measured = {
        "Discarding adapter": in_ib(SMALL, "profiles.profiles", IB_SIZES, True),
        "InfiniBand": in_ib(SMALL, "profiles.profiles", IB_SIZES, False),
        "Soft-RoCE": in_guest("profiles.profiles", GUEST_SIZES, False),
    }
    rows = [
        [lab, size, row["cores"] if lab == "InfiniBand" else "", role, *(f"{share:.1f}" for share in shares.values())]
        for lab, sizes in measured.items()
        for size, row in sizes.items()
        for role, shares in row["threads"].items()
    ]
    heading = ["Lab", "Bytes", "Cores", "Thread", "The tool", "Adapter or driver", "Kernel"]
    return measured, Table("Where a data thread's time goes, %", heading, rows)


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
        cases[f"{count}, 1% loss"] = (1, "", f"{count} --size 64 --max-loss 1.1%", 1)
    measured: Json = defaultdict(list)
    for _, (name, case) in itertools.product(range(5), cases.items()):
        run = in_ib(WIDE, "timings.one_run", *case)
        # Only the long runs' rates depend on the cores.
        measured[f"`{name}`" + (f", cores {run['cores']}" if "loss" in name else "")].append(run)
    scales = {
        "seconds": 1e3,
        "sender_mib": 1,
        "receiver_mib": 1,
        "sent_per_s": 1e-6,
        "received_per_s": 1e-6,
        "lost_percent": 1,
    }
    rows = [
        [name, *(digits(statistics.median(run[key] for run in runs) * scale) for key, scale in scales.items())]
        for name, runs in measured.items()
    ]
    heading = ["Run", "ms", "Sender, MiB", "Receiver, MiB", "Sent, M/s", "Received, M/s", "Lost, %"]
    return measured, Table("Time and peak memory, InfiniBand lab", heading, rows)


def pacing() -> Part:
    measured = in_ib(SMALL, "timings.pacing")
    rows = [[f"{int(rate):,}", f"{got:,.2f}", f"{100 * (got / int(rate) - 1):+.3f}"] for rate, got in measured.items()]
    return measured, Table("`--rate`, InfiniBand lab", ["Asked", "Sent", "Error, %"], rows)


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
    start, reaction, discarding, delivering, guest, profile, instructions, checking, growth, pacing, latency, commands,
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
