"""Starting or joining Ray without its habits of probing cloud addresses and listening everywhere."""

import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.services import canonicalize_bootstrap_address_or_die, find_node_ids
from ray._raylet import AuthenticationTokenLoader, Config, GcsClient
from ray.job_config import JobConfig

from distbp.errors import ClusterError, InputError
from distbp.runtime.ray import limits
from distbp.runtime.waiting import holding

logger = logging.getLogger(__name__)

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_REACH_SECONDS = 6
# Ray's socket paths must fit into 107 bytes, and it adds some 67 to its folder's.
_LONGEST_FOLDER = 40


@contextmanager
def discreet_ray() -> Iterator[None]:
    """Make a Ray node that starts inside this block send no report and ask no metadata service.

    A node that is given no address takes loopback, and does not look for a route to a public resolver.
    Ray reads most of these settings when it is imported, which a caller may have done already, so they are
    set on its modules as well as in the environment that its processes inherit.
    """
    # Ray would run actors at a lower priority than anything else, and one slow actor holds up the rest.
    settings = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_worker_niceness": str(os.nice(0))}
    # It would also keep a used payload for up to a second, so that the next one had to touch fresh memory.
    settings["RAY_free_objects_period_milliseconds"] = "0"
    if limits.object_store_bytes():
        settings["MALLOC_ARENA_MAX"] = "2"  # each arena maps 64 MB, and Ray has dozens of threads
    with (
        patch.dict(os.environ, _QUIET | _ONE_THREAD | settings),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # The API server is the process that probes for a cloud; no flag turns that off.
        patch.object(Node, "start_api_server"),
        patch.object(Node, "start_monitor"),
        # A node with any /dev/accel* is taken for a TPU host, and asks Google's metadata service which.
        patch("ray._private.accelerators.get_all_accelerator_resource_names", set),
    ):
        yield


def reread_authentication() -> None:
    """Make Ray take the mode and the token from the environment again, as it keeps what it has read."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Yield a private folder whose path is short enough for Ray's sockets."""
    fits = len(tempfile.gettempdir()) + len("/distbp-12345678") <= _LONGEST_FOLDER
    # A `TemporaryDirectory` would also be removed by the exit of a forked child.
    folder = tempfile.mkdtemp(prefix="distbp-", dir=None if fits else "/tmp")
    owner, getpid = os.getpid(), os.getpid  # a child gets here when its modules are gone
    try:
        yield folder
    finally:
        if getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM, since a Ray that is half started or half stopped leaves processes behind.

    This also undoes Ray's replacement of the caller's handlers.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda number, _: caught.append(number)) for number in numbers]
    try:
        with patch("ray._private.utils.set_sigterm_handler"):
            yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])


def _log(message: dict[str, Any], ignore_prefix: bool) -> None:
    logger.debug("Ray: %s", " ".join(message["lines"]))


def _init(**settings: Any) -> None:
    with patch.dict(os.environ, RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1"), ExitStack() as patches:
        # Ray puts the working folder first on the actors' path, where a checkout would hide this package.
        there = Path("distbp", "__init__.py")
        if there.is_file() and not there.parent.samefile(Path(__file__).parents[2]):
            patches.enter_context(patch.object(JobConfig, "_runtime_env_has_working_dir"))
            settings["job_config"] = JobConfig(_py_driver_sys_path=sys.path[:1])
        ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **settings)


def _start(cores: int, exits: ExitStack) -> None:
    folder = exits.enter_context(scratch_folder())
    exits.callback(reread_authentication)
    # Ray does not wait for the processes that it kills, which may still be writing to the folder.
    ended = exits.enter_context(ExitStack())
    exits.callback(ray.shutdown)
    # A token of its own keeps the machine's other users out, and Ray from writing one to the home folder.
    with discreet_ray(), patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)):
        reread_authentication()
        _init(
            address="local",
            num_cpus=cores,
            num_gpus=0,
            object_store_memory=limits.object_store_bytes(),
            include_dashboard=False,
            _temp_dir=folder,
        )
    started = ray._private.worker._global_node.all_processes
    for entry in chain(*started.values()):
        ended.callback(entry.process.wait)
    # Ray asks its workers to end, and waits for them. One that hangs would outlive it.
    (raylet,) = started[ray_constants.PROCESS_TYPE_RAYLET]
    exits.callback(_kill_workers, psutil.Process(raylet.process.pid))


def _kill_workers(raylet: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        kill_all(child for child in raylet.children() if "Agent" not in child.name())


def _knock(address: str) -> None:
    """Fail within seconds if no head is there, where Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise InputError(f"address must be the head's HOST:PORT, or 'auto', not {address!r}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS) as line:
            # Unencrypted, a gRPC server speaks first, with an HTTP/2 frame of type 4.
            if not ray_constants.env_bool("RAY_USE_TLS", False) and line.recv(4)[3:] != b"\4":
                raise ConnectionError("something else answers there")
    except OSError as error:
        raise ClusterError(f"cannot reach a Ray head at {address}: {error}") from error


@contextmanager
def _native_errors_hidden() -> Iterator[None]:
    with open(os.dup(2), "wb") as kept, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)


def _admits(address: str, mode: str) -> bool:
    """Take up a mode of authentication, and say whether the head then answers."""
    os.environ["RAY_AUTH_MODE"] = mode
    reread_authentication()
    try:
        ensure_token_if_auth_enabled(create_token_if_missing=False)
        head = canonicalize_bootstrap_address_or_die(address)
        with _native_errors_hidden():  # a refusal is printed, though the next mode may be the right one
            GcsClient(address=head).get_all_node_info(_REACH_SECONDS)
    except ray.exceptions.AuthenticationError:
        return False
    return True


def _join(address: str, exits: ExitStack) -> None:
    if address != "auto":
        _knock(address)
    if not find_node_ids():
        raise ClusterError(
            f"cannot join {address}: no Ray node runs on this machine. Run distbp on one of them"
        )
    exits.callback(reread_authentication)
    exits.callback(ray.shutdown)
    with discreet_ray(), patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", 1):
        # Ray's default is a token from version 2.61 and none before, whatever the cluster uses.
        modes = [os.environ["RAY_AUTH_MODE"]] if "RAY_AUTH_MODE" in os.environ else ["disabled", "token"]
        if not any(_admits(address, mode) for mode in modes):  # `discreet_ray` restores the environment
            raise ClusterError(
                f"the Ray head at {address} needs its token, and this process has none or a wrong one. "
                "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN_PATH to a file that holds it"
            )
        _init(address=address)


class _Connection:
    """This process's one connection to Ray, shared by its clusters and ended with the last of them."""

    def __init__(self) -> None:
        self.private = False  # started by distbp, for this process alone
        self._address: str | None = None
        self._users = 0
        self._exits = ExitStack()
        self._lock = threading.RLock()

    def use(self, address: str | None, cores: int, exits: ExitStack) -> None:
        """Connect, unless the process is connected already, until `exits` closes."""
        with holding(self._lock), _signals_deferred():
            limits.note_use()
            self._users += 1
            exits.callback(self._release)
            if ray.is_initialized():
                current = ray.get_runtime_context().gcs_address
                if address not in (None, self._address, current) and (self.private or address != "auto"):
                    raise ClusterError(
                        f"cannot join {address}: this process already uses the Ray at {current}"
                    )
                return
            self.private, self._address = address is None, address
            # Ray prints news of a lost node to standard output, where a result may be going.
            self._exits.enter_context(patch("ray._private.worker.print_to_stdstream", _log))
            try:
                _start(cores, self._exits) if address is None else _join(address, self._exits)
            except (ClusterError, InputError):
                raise
            except Exception as error:
                what = f"join Ray at {address}" if address else "start Ray"
                raise ClusterError(f"cannot {what}: {error}") from error

    def _release(self) -> None:
        with self._lock, _signals_deferred():
            self._users -= 1
            if not self._users:
                self.private, self._address = False, None
                self._exits.close()


connection = _Connection()
