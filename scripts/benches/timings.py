"""How long whole commands take, and how time and memory grow. Runs inside a lab."""

import contextlib
import time
from pathlib import Path

import cores
from labs import Host, Json, background, ib_host, journal, pair, receiver, reports, run, seconds


def start_to_exit(rounds: int) -> Json:
    sender, server = pair()
    mckey = f"{sender.prefix} mckey -s -m 239.1.2.3 {sender.bind}"
    with receiver(server):
        return [[seconds(mckey), seconds(sender.probe("send"))] for _ in range(rounds)]


def after_the_last_switch(sweeping: bool, rounds: int) -> Json:
    """The wait, and the time from the last change to a switch's table to the first message, by the lab's journal."""
    measured = []
    for index in range(rounds):
        # A fresh group, so that no earlier tree serves it.
        group = f"-m 239.1.1.{index}"
        with receiver(ib_host("h20-1"), group):
            run("labctl sweep --wait")
            if sweeping:
                run("labctl sweep")
            # Otherwise it would listen to the group first, and the sweep would be over before its join.
            readiness = reports(ib_host("h0-1").probe(f"send {group} --share-group"))[0]["readiness"]
        notes = journal()
        first_message = max(at for at, words in notes if words[0] == "chained")
        programmed = max(at for at, words in notes if words[0] == "programmed" and at < first_message)
        # A reused MLID may still have its last group's tree, and then no switch was waited for.
        if programmed > max(at for at, words in notes if words[:2] == ["joined", "h0-1"]):
            measured.append([readiness["waited_us"] / 1e6, first_message - programmed])
    return measured


def metered(host: Host, name: str) -> Host:
    return host.through(f"time --quiet -f %M -o {name}")


def peak_mib(name: str) -> float:
    return int(Path(name).read_text()) / 1024


def one_run(receivers: int, receiving: str, sending: str, loss_percent: int) -> Json:
    def send() -> tuple[Json, float]:
        start = time.perf_counter()
        report = reports(metered(ib_host("h0-1"), "sender").probe(f"send -r {receivers} {sending}"))[0]
        return report, time.perf_counter() - start

    run(f"labctl loss h1-0 {loss_percent}")
    with contextlib.ExitStack() as stack:
        hosts = [ib_host(f"h{1 + index % 8}-{index // 8}") for index in range(receivers)]
        first = stack.enter_context(receiver(metered(hosts[0], "receiver"), receiving))
        for host in hosts[1:]:
            stack.enter_context(receiver(host, receiving))
        placement, (report, took) = cores.placed(send)
        first.wait()
    return {
        "cores": placement,
        "seconds": took,
        "sender_mib": peak_mib("sender"),
        "receiver_mib": peak_mib("receiver"),
        "sent_per_s": report["sent"]["messages_per_s"],
        "received_per_s": sum(delivery["messages_per_s"] for delivery in report["deliveries"]) / receivers,
        "lost_percent": 100 * report["deliveries"][0]["lost"] / report["deliveries"][0]["expected"],
    }


def pacing() -> Json:
    """Timed from outside: how much longer a run takes with five seconds' worth more messages."""

    def reached(rate: int) -> float:
        line = f"send --rate {rate} --max-loss 1% --count"
        shorter, longer = (seconds(pair()[0].probe(f"{line} {rate * length}")) for length in (1, 6))
        return 5 * rate / (longer - shorter)

    with receiver(pair()[1]):
        return {str(rate): reached(rate) for rate in (10, 333, 10_000, 100_000, 1_000_000)}


def latency(rates: list[str]) -> Json:
    sender, server = pair()
    with receiver(server):
        lines = {rate: f"send --latency --duration 3s --rate {rate} --max-loss 1%" for rate in rates}
        return {
            rate: {**reports(sender.probe(line))[0]["latency"][0], "histogram_ns": None} for rate, line in lines.items()
        }


def mesh_seconds(ranks: int, flags: str) -> float:
    lines = [
        ib_host(f"h{rank % 8}-{rank // 8}").probe(f"mesh --rank {rank} --ranks {ranks} {flags}")
        for rank in range(ranks)
    ]
    with contextlib.ExitStack() as stack:
        start = time.perf_counter()
        for line in lines[1:]:
            stack.enter_context(background(line))
        run(lines[0])
        return time.perf_counter() - start


def commands(rounds: int) -> Json:
    """Seconds for each of ours, and for its peer where there is one."""
    sender, server = pair()
    ours, unpaused = f"{sender.prefix} mcast-probe", ib_host("h0-1", "--no-sleep --discard all").prefix
    blast = "-s -m 239.1.2.3 -C 10000"
    lines = {
        "mckey -s -C 10000, no pause": (
            f"{unpaused} mcast-probe mckey --pause 0s {blast}",
            f"{unpaused} mckey {blast}",
        ),
        "cc CT": (f"{ours} cc CT 1", f"{sender.prefix} ibccquery CT 1"),
        "doctor": (f"{ours} doctor", None),
        "send --size 32..2048": (f"{ours} send --size 32..2048", None),
        "send --repeat 10": (f"{ours} send --repeat 10", None),
        "send --snapshot switch --trace": (f"{ours} send --snapshot switch --trace", None),
        "send --rate 100k --burst 100": (f"{ours} send --rate 100k --burst 100", None),
    }
    with receiver(server):
        measured: Json = {
            name: [[seconds(line), peer and seconds(peer)] for _ in range(rounds)]
            for name, (line, peer) in lines.items()
        }
        run("labctl cap h1-2 50000")
        start = time.perf_counter()
        found = reports(sender.probe("send --find-rate 10M --max-loss 0.5%"))[0]["rate_search"]["found_per_s"]
        measured[f"send --find-rate 10M --max-loss 0.5%, capped at 50,000: finds {found:,.0f}"] = [
            [time.perf_counter() - start, None]
        ]
        run("labctl cap h1-2 0")
    for ranks, flags in [(8, ""), (32, ""), (32, "--all-at-once")]:
        measured[f"mesh {flags}".strip() + f", {ranks} ranks"] = [
            [mesh_seconds(ranks, flags), None] for _ in range(rounds)
        ]
    return measured
