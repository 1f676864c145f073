import os
import socket
from contextlib import closing

import pytest

from ng_core.socket_owners import SocketOwners
from tests.support.neighbour import UID, Listener, neighbours_socket


@pytest.fixture
def owners():
    with closing(SocketOwners()) as owners:
        yield owners


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.9", "::1", "::ffff:127.0.0.1"])
def test_a_caller_is_ours_only_while_we_hold_its_socket(owners, host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True) as listener:
        for caller, is_ours in [(socket.socket(family), True), (neighbours_socket(family), False)]:
            caller.connect((host, listener.getsockname()[1]))
            accepted, address = listener.accept()
            with accepted:
                assert owners.is_own_caller(accepted.getsockname(), address) == is_ours
                caller.close()
                assert not owners.is_own_caller(accepted.getsockname(), address)


def test_our_listener_on_a_callers_port_does_not_vouch_for_it(owners):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert not owners.is_own_caller(("127.0.0.1", 11000), ours.getsockname())


@pytest.mark.parametrize("defers", [False, True])
def test_a_listener_is_judged_before_it_accepts(owners, defers):
    with closing(Listener()) as listener:
        listener.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 10 * defers)
        with socket.create_connection(("127.0.0.1", listener.port)) as caller:
            assert str(UID) in owners.distrust(caller.getsockname(), caller.getpeername())


def test_a_connection_is_judged_after_its_listener_has_gone(owners):
    with closing(Listener()) as listener, socket.create_connection(("127.0.0.1", listener.port)) as caller:
        listener.socket.settimeout(10)
        with listener.socket.accept()[0] as accepted:
            os.fchown(accepted.fileno(), UID, -1)
            listener.close()
            assert str(UID) in owners.distrust(caller.getsockname(), caller.getpeername())


def test_a_neighbours_port_says_nothing_about_another_machine(owners):
    with closing(Listener("0.0.0.0")) as listener:
        assert owners.distrust(("192.0.2.1", 40000), ("192.0.2.2", listener.port)) is None
        assert str(UID) in owners.distrust(("192.0.2.1", 40000), ("192.0.2.1", listener.port))
