"""Selects Gloo's network interface. By default Gloo listens on the host name's address, which can be loopback."""

import ipaddress
import logging
import os
import socket
from collections.abc import Sequence

import psutil

logger = logging.getLogger(__name__)

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_DISCARD_PORT = 9


def find_source_address(destination: str) -> str | None:
    """Returns the local address that routes to the host `destination`. Connecting a UDP socket sends no packet."""
    for family, _, _, _, socket_address in _resolve_host(destination):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(socket_address)
                return probe.getsockname()[0]
        except OSError:
            continue
    return None


def configure_gloo_interface(rank: int, source_addresses: Sequence[str | None]) -> None:
    """Sets GLOO_SOCKET_IFNAME if other nodes could not reach Gloo's default address.

    `source_addresses` contains each rank's address on its route to MASTER_ADDR.
    """
    is_single_node = len(set(source_addresses)) == 1
    if is_single_node or os.environ.get(_INTERFACE_VARIABLE) or _has_routable_host_name():
        return
    # The first node may reach MASTER_ADDR over loopback, and then uses its route to another node.
    candidates = filter(None, [source_addresses[rank], *source_addresses])
    destination = next((address for address in candidates if not _is_loopback(address)), None)
    local_address = destination and find_source_address(destination)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == local_address for entry in entries):
            logger.info("Rank %d uses %s for Gloo: its host name has no routable address.", rank, interface)
            os.environ[_INTERFACE_VARIABLE] = interface
            return


def _has_routable_host_name() -> bool:
    addresses = [socket_address[0] for *_, socket_address in _resolve_host(socket.gethostname())]
    return bool(addresses) and not any(map(_is_loopback, addresses))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _resolve_host(host: str) -> list:
    try:
        return socket.getaddrinfo(host, _DISCARD_PORT, type=socket.SOCK_DGRAM)
    except socket.gaierror:
        return []
