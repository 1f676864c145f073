"""The program of a simulator's process. It answers its server's calls over the socket whose number it is given.

A message is a pickle behind its length. A call is a method of `Batch` with its arguments, and a reply is a result and
an error's text. The first message has the import path, and the second says which batch to make.
"""

import contextlib
import faulthandler
import pickle
import pkgutil
import socket
import struct
import sys
import traceback
from io import BufferedRWPair
from typing import Any

LENGTH = struct.Struct("<Q")


def encode(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def _receive(stream: BufferedRWPair) -> Any:
    if not (header := stream.read(LENGTH.size)):
        raise EOFError
    return pickle.loads(stream.read(*LENGTH.unpack(header)))


def _serve(stream: BufferedRWPair) -> None:
    sys.path[:] = _receive(stream)
    factory, config = _receive(stream)
    batch = None
    while True:
        method, arguments = _receive(stream)
        try:
            batch = batch or pkgutil.resolve_name(factory)(config)
            reply = encode((getattr(batch, method)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            reply = encode((None, f"{type(error).__name__}: {error}"))
        stream.write(reply)
        stream.flush()


if __name__ == "__main__":
    faulthandler.enable()
    connection = socket.socket(fileno=int(sys.argv[1]))
    # A program that the environment starts would keep it open after this one's death.
    connection.set_inheritable(False)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(connection.makefile("rwb"))
