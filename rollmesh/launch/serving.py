"""Inside a server process: build the server from its orders and serve until told to stop."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import uvloop
from pydantic import ValidationError

from ng_core.config.implementations import USER_PACKAGE, load_class
from ng_core.config.kinds import FOLDERS
from ng_core.environment import Environment
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, describe_invalid
from ng_core.scrubbing import Scrubber
from ng_core.server.base import Context, Server
from ng_core.server.guard import Access
from ng_core.server.listen import listening
from rollmesh.launch.orders import BAD_CONFIG, CALLED, HEARTBEAT, HEARTBEAT_SECONDS, STOP_SIGNAL, Orders
from rollmesh.tuning import tune_gc

logger = logging.getLogger(__name__)


def serve(given: Json, reports: int) -> int:
    orders = Orders.model_validate(given)
    # Libraries stay at warning: their debug logs hold request headers.
    logging.basicConfig(format="%(levelname)s %(message)s", level=max(logging.WARNING, _level(orders)))
    for name in ("ng_core", "rollmesh", *FOLDERS.values(), USER_PACKAGE):
        logging.getLogger(name).setLevel(_level(orders))
    os.set_blocking(reports, False)
    os.set_inheritable(orders.socket_fd, False)
    try:
        uvloop.new_event_loop().run_until_complete(_serve(_build(orders), orders, reports))
    except UsageError as error:
        logger.error("%s", error)
        os.write(reports, BAD_CONFIG)
        return 2
    except Exception:
        logger.exception("the server has failed")
        return 1
    finally:
        sys.stderr.flush()
    return 0


def _level(orders: Orders) -> int:
    return logging.getLevelNamesMapping()[orders.log_level.upper()]


def _build(orders: Orders) -> Server:
    scrub = Scrubber(orders.secrets)
    state_dir = Path(orders.state_dir)
    context = Context(orders.key, scrub, orders.directory, orders.max_nesting, state_dir, orders.fingerprint)
    if orders.source.kind == "trainer_server" and orders.replica and orders.fields.get("nodes", 1) > 1:
        from rollmesh.launch.further_node import FurtherNode

        return FurtherNode(context, orders.replica)
    if orders.source.import_path:
        # For the processes that the server starts, such as a trainer's ranks.
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*orders.source.import_path, inherited]))
    implementation = load_class(orders.source)
    try:
        config = implementation.config_type().model_validate(orders.fields)
    except ValidationError as error:
        raise UsageError(describe_invalid(error)) from None
    if issubclass(implementation, Environment):
        from resources_servers.server import EnvironmentServer

        return EnvironmentServer(implementation, config, context)  # type: ignore[arg-type]
    assert issubclass(implementation, Server)
    return implementation.create(config, context)


async def _serve(server: Server, orders: Orders, reports: int) -> None:
    stop = asyncio.Event()
    access = Access(orders.directory.token, orders.exposed)

    def report(line: bytes) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(reports, line)

    loop = asyncio.get_running_loop()
    if orders.outlasts_sigterm:
        loop.add_signal_handler(
            signal.SIGTERM, logger.info, "SIGTERM is left to the launcher, which saves the run first"
        )
    sock = socket.socket(fileno=orders.socket_fd)
    async with server.lifespan(), listening(server, sock, access, on_first_work=partial(report, CALLED)):
        loop.add_signal_handler(STOP_SIGNAL, stop.set)
        if not orders.outlasts_sigterm:
            loop.add_signal_handler(signal.SIGTERM, stop.set)
        tune_gc()
        while not stop.is_set():
            report(HEARTBEAT)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), HEARTBEAT_SECONDS)
