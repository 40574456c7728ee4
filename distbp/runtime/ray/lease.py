"""A session's hold on a cluster, which ends when the session is closed or goes out of scope."""

import itertools
import logging
import threading
import weakref
from collections import Counter
from functools import cache
from queue import SimpleQueue

from distbp.runtime.ray import limits
from distbp.runtime.ray.cluster import Cluster
from distbp.runtime.ray.pool import ActorPool

logger = logging.getLogger(__name__)

# Sessions that name no cluster share one per number of workers, for as long as any of them is open.
_implicit: dict[int, Cluster] = {}
_borrowers: Counter[int] = Counter()
_lending = threading.Lock()
_sessions = itertools.count(1)


class Lease:
    """`session` names the holder's blocks on the actors of `pool`, which start at the first `renew`."""

    def __init__(self, holder: object, cluster: Cluster | int) -> None:
        """Lease `cluster`, or an implicit one with that number of workers, while `holder` lives."""
        limits.check_fork()
        self.session = next(_sessions)
        self.pool: ActorPool | None = None
        self._borrowed = cluster if isinstance(cluster, int) else 0
        with _lending:
            if isinstance(cluster, int):
                _borrowers[cluster] += 1
                cluster = _implicit.setdefault(cluster, Cluster(cluster))
            # A finalizer runs on any thread, maybe inside Ray or under a lock, so it only leaves a note.
            self._finalizer = weakref.finalize(holder, _dropped().put, self)
        self._finalizer.atexit = False
        self._cluster = cluster

    def renew(self) -> ActorPool:
        self.pool = self._cluster.pool()
        return self.pool

    def end(self) -> None:
        """Free the blocks, and end an implicit cluster that nobody else holds."""
        self._finalizer.detach()
        if limits.forked():
            return
        if self.pool:
            self.pool.forget(self.session)
        with _lending:
            workers, self._borrowed = self._borrowed, 0
            if not workers:
                return
            _borrowers[workers] -= 1
            if _borrowers[workers]:
                return
            del _implicit[workers]
        self._cluster.close()


@cache
def _dropped() -> SimpleQueue[Lease]:
    """Return the queue of a thread that ends the leases whose holders are gone."""
    queue: SimpleQueue[Lease] = SimpleQueue()
    threading.Thread(target=_end_each, args=(queue,), name="distbp-leases", daemon=True).start()
    return queue


def _end_each(queue: SimpleQueue[Lease]) -> None:
    while True:
        try:
            queue.get().end()
        except Exception:
            logger.exception("could not free the blocks of a dropped solver")
