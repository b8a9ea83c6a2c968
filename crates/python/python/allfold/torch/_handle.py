"""Handles, by which processes form a world with no store: each says where its process would be rank 0."""

import ipaddress
import os
import re
import secrets
import socket
from datetime import timedelta

from allfold import Communicator, InvalidArgumentError


class Handle:
    """This process's own. `store_host` is only used to choose among this host's addresses."""

    def __init__(self, store_host: str | None) -> None:
        known_host = store_host or os.environ.get("MASTER_ADDR") or socket.gethostname()
        address, advertised = _address_towards(known_host), _advertised_host()
        # Without this, a world as large as the launcher's job on this host would stay on loopback.
        self._advertise = None if advertised or os.environ.get("ALLFOLD_INTERFACE") else address
        # It never listens. It keeps the port from other programs, and lets allfold have it.
        self._reserved = socket.socket()
        self._reserved.bind(("", 0))
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port = self._reserved.getsockname()[1]
        self.text = f"allfold {advertised or address or known_host} {port} {secrets.token_hex(32)}"

    def join(self, first: str, rank: int, size: int, timeout: timedelta) -> Communicator:
        """Join the world whose rank 0 has the handle `first`."""
        host, port, secret = parse(first)
        return Communicator(
            rank=rank,
            world_size=size,
            master_addr=host,
            master_port=port,
            secret=None if os.environ.get("ALLFOLD_SECRET") else secret,
            advertise=self._advertise,
            timeout=timeout.total_seconds(),
        )

    def close(self) -> None:
        self._reserved.close()


def parse(handle: str) -> tuple[str, int, str]:
    """Its host, port and secret."""
    if not (found := re.fullmatch(r"allfold (\S+) (\d+) (\w+)", handle)):
        raise InvalidArgumentError(f"the handle that starts with {handle[:20]!r} is not one of allfold's")
    return found[1], int(found[2]), found[3]


def _advertised_host() -> str:
    """`ALLFOLD_ADVERTISE` without its port."""
    return re.sub(r"^\[(.*)\].*|^([^:]*):\d+$", r"\1\2", os.environ.get("ALLFOLD_ADVERTISE", "").strip())


def _address_towards(host: str) -> str | None:
    """Our address on the route to `host`. None if that is loopback, where its name serves others better."""
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # For UDP, this sends nothing.
        address: str = probe.getsockname()[0]
    return None if ipaddress.ip_address(address).is_loopback else address
