"""Time two workers, and two nodes of one core each, against one core. It needs two idle cores.

The parts: `local` workers; `nodes` on loopback; `delayed` nodes in network namespaces (needs root and ip);
the transport's `latency`; two independent
processes as the `ceiling`; `hypre` on one and two MPI ranks; one worker at `half` speed; and `others`,
which is IJGP, MAP, min-sum and exact variances on two nodes.
"""

import argparse
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from measuring import best_of, geometric_mean, print_table, timed

# isort: split
import namespaces
import numpy as np
import psutil
from bench_linear import Peers, checked, fastest, system
from check_failures import actor_ids

import distbp
from distbp import gallery
from distbp.runtime.block import Block, Step
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.session import Session

# Each family's unknowns, in units of --unknowns.
SYSTEMS = {"poisson2d": 4, "poisson3d": 4, "jump2d": 1, "thinplate": 1}
PARTS = ("local", "nodes", "delayed", "latency", "ceiling", "hypre", "half", "others")
_HALO_BYTES = 1 << 16
MESSAGE_BYTES = (8, 1 << 10, _HALO_BYTES, 1 << 20)
_DELAY_SECONDS = 0.25e-3
_SIGNAL_SECONDS = 1e-3
_SPAWN = multiprocessing.get_context("spawn")


def _bounce(block: Block, size: int) -> Step[float]:
    array, other, times = np.zeros(size // 8), 1 - block.index, []
    for _ in range(min(300, (1 << 25) // size)):
        start = time.perf_counter()
        if block.index == 0:
            block.send(other, array)
        array = yield from block.receive(other)
        if block.index == 1:
            block.send(other, array)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Measurements:
    """The figures of one place to run: this process, or the two actors of a `cluster`."""

    def __init__(self, arguments: argparse.Namespace, cluster: distbp.Cluster | None = None) -> None:
        self._arguments = arguments
        self._where: dict[str, Any] = {"cluster": cluster} if cluster else {"workers": 0}

    def round_trips(self) -> list[float]:
        """Return the median seconds that an array of each size takes from block to block and back."""
        options = RunOptions(**self._where)
        with Session(options, options.placement()) as session, Run(options) as run:
            return [session.run(_bounce, lambda _, size=size: size, run)[0] for size in MESSAGE_BYTES]

    def system(self, family: str) -> dict[str, Any]:
        """Return the seconds of a whole call and of its solve phase, and its iterations."""
        A, b = system(family, SYSTEMS[family] * self._arguments.unknowns)
        options = self._where
        with distbp.Solver(A, **options) as solver:
            solver.solve(b)
            phase, result = best_of(self._arguments.repeats, lambda: solver.solve(b))
        whole = best_of(self._arguments.repeats, lambda: distbp.solve(A, b, **options))[0]
        return {"solve": phase, "whole": whole, "iterations": checked(A, b, result).iterations}

    def systems(self, families: Sequence[str]) -> dict[str, dict[str, Any]]:
        return {family: self.system(family) for family in families}

    def others(self) -> dict[str, float]:
        for call in _other_jobs(min(self._arguments.unknowns, 1e5)).values():
            call(**self._where)
        jobs = _other_jobs(self._arguments.unknowns)
        return {
            name: best_of(self._arguments.repeats, partial(call, **self._where))[0]
            for name, call in jobs.items()
        }


def _other_jobs(unknowns: float) -> dict[str, Callable[..., Any]]:
    side = round(unknowns**0.5)
    A, b = gallery.membrane(side)
    wide, _ = gallery.membrane(4 * side // 3)
    costs = np.random.default_rng(0).random((side // 2, side // 2, 16))
    return {
        "IJGP": partial(distbp.marginals, gallery.ising_grid(2 * side // 3, 0.5), method="ijgp", ibound=6),
        "MAP on a grid": partial(
            distbp.most_probable, distbp.grid_model(costs, distbp.Potts(0.3)), maxiter=50
        ),
        "min-sum": partial(distbp.solve, A, b, method="min-sum"),
        "exact variances": partial(distbp.variances, wide, method="exact"),
    }


def _solver_seconds(family: str, unknowns: float, repeats: int, barrier: Any) -> dict[str, float]:
    """Time one of two independent processes. The pair makes two solves in that time, so half of it counts."""
    A, b = system(family, SYSTEMS[family] * unknowns)

    def together(work: Callable[[], Any]) -> float:
        barrier.wait()
        return timed(lambda: (work(), barrier.wait()))[0]

    with distbp.Solver(A, workers=0) as solver:
        iterations = solver.solve(b).iterations
        phase = min(together(lambda: solver.solve(b)) for _ in range(repeats))
    whole = min(together(lambda: distbp.solve(A, b, workers=0)) for _ in range(repeats))
    return {"solve": phase / 2, "whole": whole / 2, "iterations": iterations}


def _stop_and_go(pid: int) -> None:
    while True:
        for number in (signal.SIGSTOP, signal.SIGCONT):
            os.kill(pid, number)
            time.sleep(_SIGNAL_SECONDS)


def _crowd(pid: int) -> None:
    os.sched_setaffinity(0, os.sched_getaffinity(pid))
    while True:
        pass


@contextmanager
def _held(cluster: distbp.Cluster, hold: Callable[[int], None]) -> Iterator[None]:
    """Give each actor a core, and have `hold` slow the second one down."""
    pids = actor_ids(cluster)
    for pid, core in zip(pids, _cores(), strict=True):
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, {core})
    holder = _SPAWN.Process(target=hold, args=(pids[1],))
    holder.start()
    try:
        time.sleep(1.5)  # for it to start
        yield
    finally:
        holder.kill()
        holder.join()
        os.kill(pids[1], signal.SIGCONT)


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))[:2]


class Benchmark:
    """Each part prints its table. Figures that several parts need are measured once."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._families = arguments.families
        self._large = [family for family in self._families if SYSTEMS[family] > 1]
        self._one_core = cache(Measurements(arguments).system)
        self._accounts = cache(self._block_accounts)
        self._round_trips: dict[str, list[float]] = {}

    def _block_accounts(self, family: str) -> Sequence[Any]:
        A, b = system(family, SYSTEMS[family] * self._arguments.unknowns)
        return distbp.solve(A, b, workers=0, blocks=2).block_stats

    def _launch(self, families: Sequence[str], others: bool = False, delayed: bool = False) -> dict[str, Any]:
        """Run this script as the job of two nodes, each held to a core, and return its figures."""
        first, second = _cores()
        shell = f"sh -c 'exec taskset -c $(({first} + {{host}} * {second - first})) sh -c \"$0\"'"
        if delayed:
            shell = f"ip netns exec {namespaces.host_name('{host}')} {shell}"
        command = [
            sys.executable,
            "-m",
            "distbp",
            "launch",
            "--no-compile",
            "--hosts",
            "0,1",
            "--shell",
            shell,
            "--cpus",
            "1",
        ]
        command += ["--python", sys.executable, "--head-ip", namespaces.HEAD_IP if delayed else "127.0.0.1"]
        command += ["--", __file__, "--unknowns", str(self._arguments.unknowns)]
        command += ["--repeats", str(self._arguments.repeats), "--families", *families]
        command += ["--parts", "others" if others else "nodes"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    def _compare(self, title: str, figures: dict[str, Any], round_trips: Sequence[float] = ()) -> None:
        print(f"## {title}: seconds, and speed against one core\n")
        header = ["", "iterations", "solve phase", "speed", "whole call", "speed"]
        rows = []
        for family, two in figures.items():
            one = self._one_core(family)
            row = [family, f"{one['iterations']} to {two['iterations']}"]
            for key in ("solve", "whole"):
                row += [two[key], one[key] / two[key]]
            if round_trips:
                row.append(f"{self._modelled(family, round_trips) / two['solve'] - 1:+.0%}")
            rows.append(row)
        means = [geometric_mean(row[column] for row in rows) for column in (3, 5)]
        rows.append(["geometric mean", "", "", means[0], "", means[1], *[""][: bool(round_trips)]])
        print_table(header + ["the model's error"] * bool(round_trips), rows)

    def _modelled(self, family: str, round_trips: Sequence[float]) -> float:
        """Return the solve phase by the model of docs/scaling.md, at the measured latency and bandwidth."""
        latency = round_trips[0] / 2
        per_byte = (round_trips[MESSAGE_BYTES.index(_HALO_BYTES)] / 2 - latency) / _HALO_BYTES
        return max(
            block.compute_seconds + block.messages * latency + block.bytes * per_byte
            for block in self._accounts(family)
        )

    def local(self) -> None:
        with distbp.Cluster(workers=2) as cluster:
            figures = Measurements(self._arguments, cluster).systems(self._families)
        self._compare("Two local workers", figures)

    def nodes(self) -> None:
        figures = self._launch(self._families)
        self._round_trips["two nodes"] = figures["round trips"]
        self._compare("Two nodes", figures["systems"], figures["round trips"])

    def delayed(self) -> None:
        with namespaces.hosts(2, _DELAY_SECONDS):
            figures = self._launch(self._large, delayed=True)
        self._round_trips["two nodes, delayed"] = figures["round trips"]
        title = f"Two nodes, {1e3 * _DELAY_SECONDS:g} ms apart"
        self._compare(title, figures["systems"], figures["round trips"])

    def ceiling(self) -> None:
        figures = {}
        with _SPAWN.Manager() as manager, ProcessPoolExecutor(2, _SPAWN) as pool:
            for family in self._families:
                settings = family, self._arguments.unknowns, self._arguments.repeats, manager.Barrier(2)
                pair = [pool.submit(_solver_seconds, *settings) for _ in range(2)]
                figures[family] = pair[0].result()
        self._compare("Two independent processes, per solve", figures)

    def hypre(self) -> None:
        print("## hypre, set-up and solve: seconds\n")
        rows = []
        with tempfile.TemporaryDirectory() as folder:
            peers = Peers(self._arguments.peer_python, Path(folder))
            for family in self._families:
                A, b = system(family, SYSTEMS[family] * self._arguments.unknowns)
                own = self._one_core(family)["whole"]
                one, two = (peers.run(A, b, ["hypre"], max(own, 0.5), 1, ranks) for ranks in (1, 2))
                gain = one["hypre"] / two["hypre"] if fastest(one) and fastest(two) else "-"
                rows.append([family, one["hypre"], two["hypre"], gain])
        gains = [row[-1] for row in rows if row[-1] != "-"]
        rows.append(["geometric mean", "", "", geometric_mean(gains) if gains else "-"])
        print_table(["", "one rank", "two ranks", "gain"], rows)

    def half(self) -> None:
        family, rows = self._families[0], []
        print(f"## One of two workers at half speed, {family}: seconds\n")
        ideal = self._one_core(family)["solve"] / 1.5
        for name, hold in (
            ("a busy process on its core", _crowd),
            ("stopped half of the time", _stop_and_go),
        ):
            with distbp.Cluster(workers=2) as cluster, _held(cluster, hold):
                seconds = Measurements(self._arguments, cluster).system(family)["solve"]
                speeds = " and ".join(f"{speed:.2f}" for speed in cluster.pool().speeds())
            rows.append([name, speeds, seconds, seconds / ideal])
        print_table(["", "speeds found", "solve phase", "over the ideal for 1.5 cores"], rows)

    def others(self) -> None:
        one, two = Measurements(self._arguments).others(), self._launch([], others=True)["others"]
        print("## Other methods: seconds\n")
        rows = [[name, one[name], two[name], one[name] / two[name]] for name in one]
        print_table(["", "one core", "two nodes", "speed"], rows)

    def latency(self) -> None:
        with distbp.Cluster(workers=2) as cluster:
            found = {"local workers": Measurements(self._arguments, cluster).round_trips()}
        if "two nodes" not in self._round_trips:
            found["two nodes"] = self._launch([])["round trips"]
        print("## An array from block to block and back: microseconds\n")
        rows = [
            [name, *(round(1e6 * each) for each in times)]
            for name, times in (found | self._round_trips).items()
        ]
        print_table(["", *(f"{size:,} bytes" for size in MESSAGE_BYTES)], rows)


def _job(arguments: argparse.Namespace) -> None:
    with distbp.Cluster(workers=2, address=arguments.address) as cluster:
        measurements = Measurements(arguments, cluster)
        figures = {
            "round trips": measurements.round_trips(),
            "systems": measurements.systems(arguments.families),
        }
        if "others" in arguments.parts:
            figures["others"] = measurements.others()
    print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--families", nargs="*", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument(
        "--unknowns", type=float, default=1e6, help="the Poisson problems have four times as many"
    )
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has petsc4py with hypre")
    parser.add_argument("--address", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.address:
        _job(arguments)
        return
    benchmark = Benchmark(arguments)
    for part in PARTS:
        if part in arguments.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
