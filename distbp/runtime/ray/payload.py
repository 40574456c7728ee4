"""Objects on their way between the driver and an actor."""

import pickle
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from distbp.runtime.ray.limits import check_room_for_payload


class Payload(NamedTuple):
    """A pickle whose arrays travel beside it, through Ray's shared memory.

    Ray hands out every array read-only, which would make kernels compile a second time. A payload copies
    those that were writable when it is opened, and leaves the read-only ones where they are.
    """

    skeleton: bytes
    buffers: list[np.ndarray]
    writable: list[bool]

    @classmethod
    def of(cls, content: Any) -> "Payload":
        found: list[pickle.PickleBuffer] = []
        skeleton = cloudpickle.dumps(content, protocol=5, buffer_callback=found.append)
        buffers = [np.frombuffer(buffer.raw(), np.uint8) for buffer in found]
        payload = cls(skeleton, buffers, [buffer.flags.writeable for buffer in buffers])
        check_room_for_payload(payload.nbytes)
        return payload

    @property
    def nbytes(self) -> int:
        return len(self.skeleton) + sum(buffer.nbytes for buffer in self.buffers)

    def open(self) -> Any:
        pairs = zip(self.buffers, self.writable, strict=True)
        return pickle.loads(
            self.skeleton, buffers=[buffer.copy() if copy else buffer for buffer, copy in pairs]
        )
