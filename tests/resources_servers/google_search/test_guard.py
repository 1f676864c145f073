"""The address check alone. Nothing here opens a socket."""

from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resources_servers.google_search.guard import may_connect


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254", "100.100.100.200"),
        *("192.0.0.192", "168.63.129.16", "224.0.0.1", "255.255.255.255"),
        *("::", "::1", "fe80::1", "fe80::1%eth0", "fd00:ec2::254", "fec0::1", "ff0e::1", "2001::1"),
        *("::ffff:127.0.0.1", "::127.0.0.1", "::ffff:0:10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::"),
    ],
)
def test_refused(address):
    assert not may_connect(address, [])


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"])
def test_public(address):
    assert may_connect(address, [])


def test_an_allowed_network_opens_only_itself():
    allowed = [ip_network("10.1.0.0/16"), ip_network("fd00::/64")]
    addresses = ["10.1.2.3", "::ffff:10.1.2.3", "fd00::5", "10.2.0.1", "fd01::5", "127.0.0.1"]
    assert [address for address in addresses if may_connect(address, allowed)] == addresses[:3]


@given(st.ip_addresses(v=4), st.sampled_from(["::ffff:", "64:ff9b::"]))
def test_wrapping_an_address_changes_nothing(address, prefix):
    assert may_connect(f"{prefix}{address}", []) == may_connect(str(address), [])
