"""A rank: a process that holds a shard of the model and does what the trainer orders."""

import contextlib
import ctypes
import logging
import os
import signal

from ng_core.jsontext import Json, dumps, loads
from ng_core.lifeline import kill_on_close
from ng_core.protocol.errors import UsageError
from trainer_server.distributed.invitation import INVITATION_VARIABLE, LIFELINE, ORDERS, PULSE, Invitation
from trainer_server.distributed.pulse import start_beating

_M_MMAP_THRESHOLD = -3


def _return_freed_tensors() -> None:
    """glibc would keep the gaps that whole layers leave between shards, and they would add up to the model."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**18)


def main() -> None:
    _return_freed_tensors()
    # A scheduler sends it to a whole job. The trainer then needs its ranks to save, and ends them itself.
    signal.signal(signal.SIGTERM, lambda *_: None)
    invitation = Invitation(**loads(os.environ.pop(INVITATION_VARIABLE)))
    rank = os.environ["RANK"]
    logging.basicConfig(format=f"%(levelname)s rank {rank}: %(message)s")
    lifeline = invitation.connect(LIFELINE)
    orders = invitation.connect(ORDERS)
    pulse = invitation.connect(PULSE)
    start_beating(pulse)
    # Each rank has a process group of its own.
    kill_on_close(lifeline.fileno(), os.getpgid(0))

    from trainer_server.distributed import sharding
    from trainer_server.distributed.orders import decode
    from trainer_server.learner import TorchLearner

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = decode(orders.recv_bytes())
            reply: Json = {"result": None}
            try:
                if method == "load":
                    if arguments[0].backend == "megatron":
                        # Its sequence parallelism overlaps transfers only if the GPU starts kernels in their order.
                        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
                    sharding.join(arguments[0].device, invitation)
                    learner = TorchLearner(*arguments)
                else:
                    reply["result"] = getattr(learner, method)(*arguments)
            except UsageError as error:
                reply = {"error": str(error), "usage": True}
            except Exception as error:
                logging.exception("%s failed", method)
                reply = {"error": f"rank {rank}: {type(error).__name__}: {error}"}
            orders.send_bytes(dumps(reply))


if __name__ == "__main__":
    main()
