"""Where the time of a sending or receiving thread goes, by perf's timer samples. Runs inside a lab."""

import re
import tempfile
from collections import Counter
from dataclasses import replace

import cores
import rates
from labs import Host, Json, ib_host, pair, receiver, run

OWN, ADAPTER, KERNEL = "own", "adapter", "kernel"
ADAPTER_LIBRARIES = re.compile("simhca|librxe|libibverbs")
# The data threads copy nothing and take no such lock. Their memcmp and their clock count as their own.
ADAPTER_CALLS = re.compile("memcpy|memmove|pthread_(mutex|spin)")


def sampled(host: Host, file: str) -> Host:
    return replace(host, prefix=f"perf record -q -e cpu-clock -F 999 -o {file} {host.prefix}")


def shares(file: str, thread: str, period: str = "0%-100%") -> dict[str, float]:
    """In percent of the thread's samples."""
    samples: Counter[str] = Counter()
    for line in run(f"perf report -q -i {file} --comms {thread} --time {period} -t | -F sample,dso,sym").splitlines():
        if line.strip():
            count, library, symbol = line.split("|", 2)
            is_adapter = ADAPTER_LIBRARIES.search(library) or ("libc" in library and ADAPTER_CALLS.search(symbol))
            samples[KERNEL if "[k]" in symbol else ADAPTER if is_adapter else OWN] += int(count)
    return {part: 100 * samples[part] / samples.total() for part in (OWN, ADAPTER, KERNEL)}


def profile(size: int, discarding: bool) -> Json:
    sender, server = pair()
    if discarding:
        sender = ib_host("h0-1", "--discard chained")
    with tempfile.TemporaryDirectory() as folder:
        with receiver(sampled(server, f"{folder}/recv"), "") as process:
            blast = sampled(sender, f"{folder}/send").probe(f"send --size {size} --duration 3s")
            line, status = (f"{blast} --open-loop", 1) if discarding else (blast, 0)
            placement, _ = cores.placed(lambda: run(line, (status,)))
            process.wait()
        threads = {"`send`": shares(f"{folder}/send", "send-0")}
        if discarding:
            threads["perftest, batched"] = perftest_shares(size, f"{folder}/perftest")
        else:
            threads["`recv`"] = shares(f"{folder}/recv", "recv-0")
    return {"cores": placement, "threads": threads}


def perftest_shares(size: int, file: str) -> dict[str, float]:
    """On the discarding adapter. Its start and end, in which it times the CPU's clock, are left out."""
    rates.perftest(sampled(ib_host("h0-1", "--discard after:1"), file), pair()[1], size, rates.BATCHED, "-D 3 -f 0")
    return shares(file, "ib_send_bw", "25%-75%")


def profiles(sizes: list[int], discarding: bool) -> Json:
    return {str(size): profile(size, discarding) for size in sizes}
