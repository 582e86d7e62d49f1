"""Messages a second and instructions a message: mcast-probe and perftest's ib_send_bw in turn. Runs inside a lab."""

import itertools
import os
import re
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cores
from labs import Host, Json, background, ib_host, pair, receiver, reports, run

PORTS = itertools.count(20000)
# Always measured too, in case noise misleads the search.
BATCHED, BATCHED_RECEIVES = "-l 64 -Q 64 --use_old_post_send", "--recv_post_list 64 -r 1024"
# Each knob is tried in turn, with the best of those before it.
SENDING_KNOBS = [
    ["-l 8 -Q 8", "-l 32 -Q 32", "-l 64 -Q 64"],
    ["--use_old_post_send"],
    ["-I {inline}"],
    ["-t 64", "-t 1024"],
]
KNOBS = [*SENDING_KNOBS, ["--recv_post_list 32 -r 4096", BATCHED_RECEIVES]]
SEND_ONLY, TWO_QPS, OPEN_LOOP = "--send-only", "--qps 2 --cpus 0,1", "--open-loop"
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


def theirs(hosts: tuple[Host, Host], size: int, flags: str) -> list[float]:
    """Sent and received, in messages a second."""
    return [side[4] * 1e6 for side in perftest(*hosts, size, flags, "-D 1 -f 0")]


def ours(hosts: tuple[Host, Host], size: int, flags: str) -> list[float]:
    """A blast that waits for its receiver must lose nothing."""
    with receiver(hosts[1], ""):
        line = hosts[0].probe(f"send --size {size} --duration 1s {flags}")
        report = reports(line, (0, 1) if OPEN_LOOP in flags else (0,))[0]
    return [report["sent"]["messages_per_s"], report["deliveries"][0]["messages_per_s"]]


def best_flags(rate: Callable[[str], tuple[str, float]], size: int, knobs: list[list[str]]) -> str:
    """A candidate meets the best so far with the cores in the same place. `rate` gives a placement and a rate."""
    seen: dict[str, dict[str, float]] = defaultdict(dict)

    def is_better(candidate: str, best: str) -> bool:
        turns = itertools.cycle([candidate, best])
        while not (common := (seen[candidate].keys() & seen[best].keys()) - {cores.MOVED}):
            flags = next(turns)
            placement, value = rate(flags)
            seen[flags][placement] = value
        return all(seen[candidate][placement] > seen[best][placement] for placement in common)

    best = ""
    for knob in knobs:
        for candidate in [f"{best} {choice.format(inline=size)}".strip() for choice in knob]:
            if ("-I" not in candidate or size <= LONGEST_INLINE) and is_better(candidate, best):
                best = candidate
    return best


def side_by_side(sizes: list[int], discarding: bool, rounds: int) -> Json:
    """Each run is sent and received, in messages a second, and where the cores were, if that matters in this lab."""
    our_hosts = their_hosts = pair()
    in_guest = "SIMHCA_LAB" not in os.environ
    if discarding:
        # Probes are posted singly and must arrive. perftest's server waits for a first message.
        our_hosts = ib_host("h0-1", "--discard chained"), our_hosts[1]
        their_hosts = ib_host("h0-1", "--discard after:1"), their_hosts[1]

    def placed(measure: Callable[[], list[float]]) -> Json:
        placement, rates = ("", measure()) if discarding or in_guest else cores.placed(measure)
        return [*rates, placement]

    def tuned_for(size: int, flags: str) -> tuple[str, float]:
        sent, received, placement = placed(partial(theirs, their_hosts, size, flags))
        return placement, sent if discarding else received

    knobs, batched = (SENDING_KNOBS, BATCHED) if discarding else (KNOBS, f"{BATCHED} {BATCHED_RECEIVES}")
    tuned = {size: sorted({"", batched, best_flags(partial(tuned_for, size), size, knobs)}) for size in sizes}
    variants = ["", SEND_ONLY if in_guest else TWO_QPS if discarding else OPEN_LOOP]
    # No credit comes for a message that was discarded.
    always = OPEN_LOOP if discarding else ""
    measured: Json = {size: {"perftest": defaultdict(list), "ours": defaultdict(list)} for size in sizes}
    # Sizes take turns, so that each meets every placement.
    for _, size in itertools.product(range(rounds), sizes):
        for flags in tuned[size]:
            measured[size]["perftest"][flags].append(placed(partial(theirs, their_hosts, size, flags)))
        for flags in variants:
            measured[size]["ours"][flags].append(placed(partial(ours, our_hosts, size, f"{flags} {always}")))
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
    """Start-up is counted in, and spread over millions of messages. A receiver is given all that it can take."""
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
        blast = f"send --size {size} --duration 6s"
        with receiver(server, ""):
            report = reports(
                ib_host("h0-1", "--discard chained").through(callgrind).probe(f"{blast} {OPEN_LOOP}"), (1,)
            )[0]
        row["ours sending"] = each(report["sent"]["messages"])
        with receiver(server.through(callgrind), "") as process:
            report = reports(sender.probe(blast))[0]
            process.wait()
        row["ours receiving"] = each(report["deliveries"][0]["received"])
    return measured
