"""Runs a part of a study inside a lab, and programs on that lab's hosts."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
Json = Any


def in_ib(shape: str, function: str, *arguments: Json) -> Json:
    """Calls `module.function` in an InfiniBand lab. perftest listens on TCP, so the lab has a network of its own."""
    with tempfile.TemporaryDirectory() as folder:
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        isolate = ["unshare", *user, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        lab = [str(ROOT / "scripts/lab"), "ib", *shlex.split(shape)]
        subprocess.run([*isolate, *lab, *_call(sys.executable, function, arguments)], check=True, cwd=folder)
        return json.loads(Path(folder, "result.json").read_text())


def in_guest(function: str, *arguments: Json, kernel: str = "6.1") -> Json:
    """The same in the Soft-RoCE guest."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "guest.sh")
        script.write_text(shlex.join(_call("python3", function, arguments)))
        settings = {**os.environ, "KERNEL": kernel, "LIMIT": "3600", "CPUS": "2"}
        subprocess.run([ROOT / "scripts/lab", "roce", script], check=True, env=settings)
        return json.loads(Path(folder, "result.json").read_text())


def _call(python: str, function: str, arguments: tuple[Json, ...]) -> list[str]:
    code = (
        f"import json, sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); import {function.split('.')[0]}; "
        f"json.dump({function}(*json.loads(sys.argv[1])), open('result.json', 'w'))"
    )
    return [python, "-B", "-c", code, json.dumps(arguments)]


@dataclass(frozen=True)
class Host:
    """What puts a program on a host: words before it, and the flags that choose the port."""

    prefix: str
    bind: str
    perftest: str

    def probe(self, arguments: str) -> str:
        return f"{self.prefix} mcast-probe {arguments} {self.bind} --json"

    def through(self, wrapper: str) -> "Host":
        return Host(f"{self.prefix} {wrapper}", self.bind, self.perftest)


def ib_host(name: str, options: str = "") -> Host:
    return Host(f"on {options} {name}", "", "")


def guest_host(number: int) -> Host:
    return Host("", f"-b 10.77.0.{number}", f"-d rxe{number} -x 1")


def pair() -> tuple[Host, Host]:
    """A sender and a receiver in whichever lab this is."""
    return (ib_host("h0-1"), ib_host("h1-2")) if "SIMHCA_LAB" in os.environ else (guest_host(1), guest_host(2))


def run(line: str, codes: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run(shlex.split(line), capture_output=True, text=True, check=False)
    if done.returncode not in codes:
        raise RuntimeError(f"{line}: status {done.returncode}\n{done.stdout[-2000:]}{done.stderr}")
    return done.stdout


def seconds(line: str) -> float:
    start = time.perf_counter()
    run(line)
    return time.perf_counter() - start


def reports(line: str, codes: tuple[int, ...] = (0,)) -> list[Json]:
    return [json.loads(text) for text in run(line, codes).splitlines()]


@contextlib.contextmanager
def background(line: str, stdout: int = subprocess.DEVNULL) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(shlex.split(line), stdout=stdout, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def receiver(host: Host, arguments: str = "--keep") -> Iterator["subprocess.Popen[str]"]:
    """A receiver that has joined."""
    with background(host.probe(f"recv {arguments}")) as process:
        if not any("has joined" in line for line in process.stderr or []):
            raise RuntimeError(f"recv {arguments} did not join")
        yield process


def journal() -> list[tuple[float, list[str]]]:
    """The InfiniBand lab's joins and table changes, each with its time in seconds."""
    lines = Path(os.environ["SIMHCA_LAB"], "journal").read_text().splitlines()
    return [(int(line.split()[0]) / 1e9, line.split()[1:]) for line in lines]
