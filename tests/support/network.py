"""A network without a route out, for faults and for other people's clients."""

import contextlib
import ctypes
import os
import subprocess

from tests.support.sandboxes import require

CLONE_FS, CLONE_NEWNS, CLONE_NEWNET = 0x200, 0x20000, 0x40000000


@contextlib.contextmanager
def only_loopback():
    """This thread, and all that it starts, gets mounts of its own and a network with nothing but loopback."""
    require("namespaces")
    libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
    homes = [os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY) for kind in ("net", "mnt")]

    def call(function, *arguments):
        assert function(*arguments) == 0, os.strerror(ctypes.get_errno())

    call(libc.unshare, CLONE_NEWNET | CLONE_NEWNS)
    try:
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield
    finally:
        # A thread can't change its mounts while it shares its working folder with the threads that it has started.
        call(libc.unshare, CLONE_FS)
        for home in homes:
            call(libc.setns, home, 0)
            os.close(home)
        os.chdir(folder)
