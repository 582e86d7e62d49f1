"""The trials of the settle study. Runs inside a lab."""

import subprocess

from labs import Host, Json, background, guest_host, ib_host, receiver, reports, run

SENDER = ib_host("h0-1")
# The attribute of the SMPs that write and read a switch's multicast table.
MULTICAST_TABLE = 0x1B
PATIENCE = "--timeout 5min --trial-timeout 2min"


def settle(sender: Host, trials: int, flags: str) -> Json:
    """A trial that times out fails the run, and is a result like any other."""
    return reports(sender.probe(f"settle --trials {trials} {PATIENCE} {flags}"), codes=(0, 1))[0]


def lose_table_writes(host: str) -> None:
    leaf = f"leaf{host[1:].split('-')[0]}"
    run(f"""labctl console 'Error "{leaf}" 20 {MULTICAST_TABLE}'""")


def on_infiniband(hosts: int, far: str, condition: str, trials: int, flags: str) -> Json:
    loads = {
        "sweeping": "sh -c 'while labctl sweep --wait; do :; done'",
        "join storm": f"labctl storm {min(hosts, 512)} --groups 8 --duration 1h",
    }
    with receiver(ib_host(far)), background(loads.get(condition, "true")):
        if condition == "lost MADs":
            lose_table_writes(far)
        return settle(SENDER, trials, f"--gap 100ms {flags}")


def send_as_a_sweep_begins(far: str) -> Json:
    """Messages lost, and join-to-ready in microseconds. Once in a lab, since a reused MLID may still have its tree."""
    with receiver(ib_host(far)):
        run("labctl sweep --wait")
        run("labctl sweep")
        delivery = reports(SENDER.probe("send --timeout 2min"), codes=(0, 1))[0]["deliveries"][0]
    return [delivery["lost"], delivery["join_to_ready_us"]]


def mckey_as_a_sweep_begins(far: str, rounds: int, sleeps: bool, lost_writes: bool) -> int:
    """In how many runs stock mckey's receiver got all its messages."""
    if lost_writes:
        lose_table_writes(far)
    passed = 0
    for index in range(rounds):
        group = f"-m 239.1.1.{index}"
        # The receiver spins while it waits, and must not slow the sweep.
        with background(f"{ib_host(far, '--no-sleep').prefix} nice -n 19 mckey {group}") as waiting:
            run("labctl sweep --wait")
            run("labctl sweep")
            run(f"{ib_host('h0-1', '' if sleeps else '--no-sleep').prefix} mckey -s {group}")
            run("labctl sweep --wait")
            passed += waiting.poll() == 0
    return passed


def on_roce(trials: int, delay: str) -> Json:
    """With a prompt switch, and with one that learns of each join late."""
    slow = (
        f"tc qdisc add dev h2 root handle 1: prio priomap{' 0' * 16}; tc qdisc add dev h2 parent 1:2 netem delay {delay}; "
        "tc filter add dev h2 parent 1: protocol ip u32 match ip protocol 2 0xff flowid 1:2"
    )
    flags = "--gap 100ms --order receiver-last"
    with receiver(guest_host(2)):
        prompt = settle(guest_host(1), trials, flags)
        subprocess.run(["sh", "-ec", slow], check=True)
        return [prompt, settle(guest_host(1), trials, flags)]
