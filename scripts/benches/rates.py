"""Messages a second and instructions a message: mcast-probe and perftest's ib_send_bw in turn. Runs inside a lab."""

import itertools
import os
import re
import subprocess
import time
from collections import Counter, defaultdict
from pathlib import Path

from labs import Host, Json, background, ib_host, pair, receiver, reports, run

PORTS = itertools.count(20000)
# Each knob is tried in turn, with the best of those before it.
POST_LISTS = ["", "-l 8 -Q 8", "-l 32 -Q 32", "-l 64 -Q 64"]
KNOBS = [["--use_old_post_send"], ["-I {inline}"], ["-t 64", "-t 1024"]]
RECEIVING_KNOBS = [["--recv_post_list 32 -r 4096", "--recv_post_list 64 -r 1024"]]
LONGEST_INLINE = 188


def result_line(output: str) -> list[float]:
    """Bytes, messages, peak and average bandwidth, and millions of messages a second."""
    rows = re.findall(r"^ \d+\s+\d+\s+[\d.]+\s+[\d.]+\s+[\d.]+", output, re.MULTILINE)
    return [float(word) for word in rows[-1].split()]


def perftest(sender: Host, server: Host, size: int, flags: str, length: str) -> tuple[list[float], list[float]]:
    port = next(PORTS)
    line = f"ib_send_bw -c UD -F -s {size} -p {port} {length} {flags}"
    with background(f"{server.prefix} {line} {server.perftest}", subprocess.PIPE) as process:
        while f":{port:04X} " not in Path("/proc/net/tcp").read_text():
            if process.poll() is not None:
                raise RuntimeError(f"{line}: {process.communicate()}")
            time.sleep(0.01)
        sent = run(f"{sender.prefix} {line} {sender.perftest} 127.0.0.1")
        return result_line(sent), result_line(process.communicate()[0])


def theirs(hosts: tuple[Host, Host], size: int, flags: str, duration: int) -> list[float]:
    """Sent and received, in messages a second."""
    return [side[4] * 1e6 for side in perftest(*hosts, size, flags, f"-D {duration} -f 0")]


def ours(hosts: tuple[Host, Host], size: int, flags: str, duration: int) -> list[float]:
    with receiver(hosts[1], ""):
        report = reports(hosts[0].probe(f"send --size {size} --duration {duration}s --max-loss 100% {flags}"))[0]
    return [report["sent"]["messages_per_s"], report["deliveries"][0]["messages_per_s"]]


def best_flags(hosts: tuple[Host, Host], size: int, duration: int, side: int) -> str:
    best, flags = 0.0, ""
    for knob in [POST_LISTS, *KNOBS, *(RECEIVING_KNOBS if side else [])]:
        for candidate in [f"{flags} {choice.format(inline=size)}".strip() for choice in knob]:
            if "-I" not in candidate or size <= LONGEST_INLINE:
                best, flags = max((best, flags), (theirs(hosts, size, candidate, duration)[side], candidate))
    return flags


def side_by_side(sizes: list[int], discarding: bool, duration: int, rounds: int) -> Json:
    """perftest is tuned for what it receives, or on the discarding adapter for what it sends."""
    our_hosts = their_hosts = pair()
    if discarding:
        # Probes are posted singly and must arrive. perftest's server waits for a first message.
        our_hosts = ib_host("h0-1", "--discard chained"), our_hosts[1]
        their_hosts = ib_host("h0-1", "--discard after:1"), their_hosts[1]
    measured: Json = {}
    for size in sizes:
        flags = best_flags(their_hosts, size, duration, 0 if discarding else 1)
        row: Json = defaultdict(list)
        row["best_flags"] = flags
        for _ in range(rounds):
            row["default"].append(theirs(their_hosts, size, "", duration))
            row["best"].append(theirs(their_hosts, size, flags, duration))
            row["ours"].append(ours(our_hosts, size, "", duration))
            if "SIMHCA_LAB" not in os.environ:
                row["send_only"].append(ours(our_hosts, size, "--send-only", duration))
            if discarding and size <= LONGEST_INLINE:
                row["inline"].append(theirs(their_hosts, size, f"{flags} -I {size}", duration))
            if discarding:
                row["two_qps"].append(ours(our_hosts, size, "--qps 2 --cpus 0,1", duration))
        measured[str(size)] = row
    return measured


def instructions_in(profile: str) -> tuple[int, int]:
    """The program's own and the adapter's. perftest's timed loop that measures the CPU's clock is in neither."""
    costs: Counter[tuple[str, str]] = Counter()
    names = {"ob": "", "fn": "", "cob": "", "cfn": ""}
    adapter, calibrating, is_call = 0, set(), False
    for line in Path(profile).read_text().splitlines():
        key, _, value = line.partition("=")
        if key in names:
            names[key] = value
        elif key == "calls":
            is_call = True
        elif line[:1].isdigit():
            function, cost = (names["ob"], names["fn"]), int([*line.split(), "0"][1])
            if not is_call:
                costs[function] += cost
            elif "simhca" in names["cob"] and "simhca" not in names["ob"]:
                adapter += cost
            elif "gettimeofday" in names["cfn"]:
                calibrating.add(function)
            if is_call:
                is_call, names["cob"] = False, ""
    clock = sum(cost for function, cost in costs.items() if function in calibrating or "gettimeofday" in function[1])
    return sum(costs.values()) - adapter - clock, adapter


def instructions(sizes: list[int]) -> Json:
    """Start-up is counted in, and spread over millions of messages. A receiver is given more than it can take."""
    callgrind = "valgrind -q --tool=callgrind --compress-strings=no --compress-pos=no --callgrind-out-file=profile"
    sender, server = pair()

    def each(count: float) -> list[float]:
        return [total / count for total in instructions_in("profile")]

    measured: Json = {}
    for size in sizes:
        row = measured[str(size)] = {}
        sent, _ = perftest(ib_host("h0-1", "--discard after:1").through(callgrind), server, size, "", "-D 4 -f 0")
        row["perftest sending"] = each(sent[1])
        _, received = perftest(sender, server.through(callgrind), size, "", "-D 4 -f 0")
        row["perftest receiving"] = each(received[1])
        blast = f"send --size {size} --duration 6s --max-loss 100%"
        with receiver(server, ""):
            report = reports(ib_host("h0-1", "--discard chained").through(callgrind).probe(blast))[0]
        row["ours sending"] = each(report["sent"]["messages"])
        # Paced, so that the few messages that fit come in long runs, as perftest's do from its deeper queue.
        with receiver(server.through(callgrind), "") as process:
            report = reports(sender.probe(f"{blast} --rate 10M --burst 100000"))[0]
            process.wait()
        row["ours receiving"] = each(report["deliveries"][0]["received"])
    return measured
