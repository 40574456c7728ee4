"""`Cluster`: Ray and its actors, kept warm between calls."""

import atexit
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from distbp.errors import ClusterError, InputError
from distbp.options import check_number
from distbp.resources import usable_cores
from distbp.runtime.ray import limits
from distbp.runtime.ray.limits import MOST_WORKERS
from distbp.runtime.waiting import holding

if TYPE_CHECKING:
    from distbp.runtime.ray.pool import ActorPool


class Cluster:
    """Ray actors that serve any number of calls, passed to them as the option ``cluster``.

    Without `address` it uses the Ray that the caller has started, and leaves that running, or else the one
    that ``RAY_ADDRESS`` names; failing that, it starts a private one that listens on loopback only. It starts
    on entry or on first use.

    Parameters
    ----------
    workers
        The number of actors. By default, one per usable core, or per free CPU of a running cluster.
    address
        ``"HOST:PORT"`` of a running cluster's head, or ``"auto"`` on one of its nodes.

    Examples
    --------
    >>> Cluster(workers=2)
    Cluster(workers=2)
    """

    def __init__(self, workers: int | None = None, address: str | None = None) -> None:
        check_number("a cluster's workers", workers, 1, MOST_WORKERS, whole=True)
        if not isinstance(address, str | None):
            raise InputError(f"address must be the head's HOST:PORT, or 'auto', not {address!r}")
        self.address = address
        self._wanted = workers
        self._pool: ActorPool | None = None
        self._closed = False
        self._exits = ExitStack()
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        self._closed = False
        self.pool()
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cluster(workers={self._wanted}" + (f", address={self.address!r})" if self.address else ")")

    @property
    def closed(self) -> bool:
        """Whether `close` has ended it."""
        return self._closed

    @property
    def workers(self) -> int:
        """The number of actors asked for. After the loss of a node, fewer may do their work."""
        if self._wanted is None:
            self._wanted = len(self.pool().members)
        return self._wanted

    @property
    def memory(self) -> int:
        """The bytes that the actors' nodes allow, added up. Memory that nodes share counts once."""
        return self.pool().memory

    def pool(self) -> "ActorPool":
        """Return the actors, starting them if need be."""
        limits.check_fork()
        with holding(self._lock):
            if self._closed:
                raise InputError("this cluster has been closed")
            if self._pool is None:
                self._start()
            assert self._pool is not None
            return self._pool

    def _start(self) -> None:
        limits.check()
        if refusal := limits.remoteness(self.address):
            raise ClusterError(refusal)
        from distbp.runtime.ray.autoscaler import await_nodes
        from distbp.runtime.ray.connection import connection
        from distbp.runtime.ray.pool import ActorPool, check_room

        address = limits.cluster_address(self.address)
        if address is None and not limits.elsewhere():
            check_room(self._wanted or 1)
        with ExitStack() as exits:
            connection.use(address, min(self._wanted or MOST_WORKERS, usable_cores()), exits)
            if not connection.private:
                await_nodes(self._wanted)
            pool = ActorPool(connection.private)
            exits.callback(pool.close)
            pool.start(self._wanted)
            self._pool, self._exits = pool, exits.pop_all()
        atexit.register(self.close)

    def close(self) -> None:
        """End the actors, and Ray too if distbp started it and no other cluster uses it."""
        if limits.forked():
            return  # they are the parent's
        with self._lock:
            self._pool, self._closed = None, True
            self._exits.close()
            atexit.unregister(self.close)
