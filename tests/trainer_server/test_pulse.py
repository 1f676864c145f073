import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import pytest

from trainer_server.distributed.pulse import wait_for_silence

# PyDLL keeps the GIL, and this sleep would return early if a signal reached it.
BUSY = """
import ctypes
from multiprocessing.connection import Connection
from trainer_server.distributed.pulse import start_beating

line = Connection(0)
start_beating(line)
print(flush=True)
ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.lifecycle
def test_a_busy_rank_is_heard_and_a_frozen_one_is_not():
    ours, theirs = socket.socketpair()
    rank = subprocess.Popen([sys.executable, "-c", BUSY], stdin=theirs, stdout=subprocess.PIPE)
    with rank, theirs, Connection(ours.detach()) as line, ThreadPoolExecutor() as pool:
        try:
            rank.stdout.readline()
            silence = pool.submit(wait_for_silence, [line], 3)
            with pytest.raises(TimeoutError):
                silence.result(5)
            rank.send_signal(signal.SIGSTOP)
            assert silence.result(30)
        finally:
            rank.kill()
