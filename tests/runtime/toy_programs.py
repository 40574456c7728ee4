"""Block programs with no numerics to speak of, for testing the runtime alone."""

import os
import signal
import tempfile
import threading
import time
from dataclasses import dataclass

import numpy as np

from distbp.results import RunResult
from distbp.runtime import collectives
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.coordinator import Measurement
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.schedules import iterate
from distbp.runtime.session import Session
from partitioners._core import jit


class Chain:
    """Jacobi's method on 2.2 x[k] - x[k-1] - x[k+1] = b[k], one unknown a block."""

    def __init__(self, block, b, x, quiet, gain):
        self.index, self.b, self.x, self.quiet, self.gain = block.index, b, x, quiet, gain
        self.neighbours = [k for k in (block.index - 1, block.index + 1) if 0 <= k < block.count]
        self.ghosts = dict.fromkeys(self.neighbours, 0.0)
        self.measured = self.best = x

    def sweep(self):
        change = self.gain * ((self.b + sum(self.ghosts.values())) / 2.2 - self.x)
        self.x += change
        return abs(change) > self.quiet

    def outgoing(self, neighbour):
        return self.x

    def absorb(self, neighbour, payload):
        self.ghosts[neighbour] = payload

    def measure(self, block):
        self.measured = self.x
        ghosts = yield from collectives.exchange(block, dict.fromkeys(self.neighbours, self.measured))
        return abs(self.b - 2.2 * self.measured + sum(ghosts.values()))

    def combine(self, first, second):
        return float(np.maximum(first, second))

    def judge(self, total):
        return Measurement(total, total <= 1e-8)

    def review(self, status):
        if status.improved:
            self.best = self.measured

    def snapshot(self):
        return {"x": (np.array([self.index]), np.array([self.best]))}


def chain_program(block, payload):
    criteria, *settings = payload
    chain = Chain(block, *settings)
    status = yield from iterate(block, chain, criteria)
    return chain.best, status


def chain_matrix(n):
    return 2.2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)


@dataclass(frozen=True, repr=False, eq=False)
class Solved(RunResult):
    """Unpacks into x, the last status and the run."""

    parts: tuple

    def __getitem__(self, index):
        return self.parts[index]


def solve_chain(b, quiet=1e-10, gain=1.0, criteria=None, **keywords):
    options = RunOptions.parse({"blocks": len(b), **keywords})
    with Run(options) as run, Session(options, options.placement()) as session:
        run.resume(lambda: fingerprint(b))

        def inputs(k):
            start, x = (run.saved.iteration, run.saved.arrays["x"][k]) if run.saved else (0, 0.0)
            return options.criteria(start=start, **criteria or {}), float(b[k]), float(x), quiet, gain

        results = session.run(chain_program, inputs, run)
        x, status = np.array([x for x, _ in results]), results[0][1]
        return run.result(
            Solved, status.reason, method="chain", iterations=status.iteration, parts=(x, status, run)
        )


def every_collective(block, _):
    k, count = block.index, block.count
    return {
        "sum": (yield from collectives.allreduce(block, 0.1 * k + 1e-3)),
        "text": (yield from collectives.allreduce(block, f"{k},")),
        "gather": (yield from collectives.gather(block, k)),
        "scatter": (yield from collectives.scatter(block, None if k else [10 * j for j in range(count)])),
        "alltoall": (yield from collectives.alltoall(block, dict.fromkeys({0, k, k * k % count}, k))),
        "broadcast": (yield from collectives.broadcast(block, k + 7)),
    }


def remember(block, payload):
    block.store["value"] = payload
    return os.getpid()


def recall(block, _):
    return (yield from collectives.allreduce(block, block.store["value"]))


def swap(block, array):
    incoming = yield from collectives.exchange(block, {1 - block.index: array})
    return incoming[1 - block.index], array.flags.writeable and incoming[1 - block.index].flags.writeable


def fail(block, error):
    if block.index == 1:
        raise error
    yield from block.receive(1)


def die(block, _):
    if block.index == 1:
        os._exit(1)
    yield from block.receive(1)


def cut_link(block, payload):
    """On the first try, block 1's actor drops the connection from block 0, and a message with it."""
    marker, sender_ends = payload
    if block.index == 0:
        block.send(1, "message")
        return None if sender_ends else (yield from block.receive(1))
    message = yield from block.receive(0)
    if not marker.exists():
        marker.touch()
        receiver = block._route.__self__._network._receiver
        receiver.unbind(receiver.last_endpoint)
        yield from block.receive(0)
    block.send(0, None)
    return message


def hang(block, payload):
    """One block's process stops, or only its program does, while the other block waits for it."""
    victim, whole_process = payload
    if block.index == victim:
        os.kill(os.getpid(), signal.SIGSTOP) if whole_process else threading.Event().wait()
    yield from block.receive(1 - block.index)


def compile_slowly(block, seconds):
    """Block 1 compiles a kernel for `seconds`, while block 0 waits for it."""

    def slow():
        pass

    def add_one(x):
        slow()
        return x + 1

    if block.index == 1:
        from numba.extending import overload

        overload(slow)(lambda: time.sleep(seconds) or (lambda: None))
        jit.kernel(add_one)(1)
    yield from collectives.allreduce(block, 1)
    return block.control.deadline.remaining


def keep_file(block, path):
    """Keep a file that is removed once the block's store is freed."""
    block.store["file"] = tempfile.NamedTemporaryFile(dir=path)  # noqa: SIM115
