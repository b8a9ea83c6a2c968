"""Joins two new TUN interfaces, and delays the packets between them. It needs no netem in the kernel.

Usage: delay_line.py SECONDS NAME NAME. It returns once the interfaces exist, and goes on in a child.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
# Checksums, and segmentation of TCP and UDP: Python could not keep up with single packets.
OFFLOADS = 0x01 | 0x02 | 0x04 | 0x20 | 0x40
MAX_PACKET = 1 << 17


def open_interface(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(
        descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR)
    )
    fcntl.ioctl(descriptor, TUNSETOFFLOAD, OFFLOADS)
    return descriptor


def relay(delay: float, ends: list[int]) -> None:
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        for end in select.select(ends, [], [], timeout)[0]:
            with contextlib.suppress(BlockingIOError):
                while True:
                    on_the_way.append((time.monotonic() + delay, sum(ends) - end, os.read(end, MAX_PACKET)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, end, packet = on_the_way.popleft()
            with contextlib.suppress(OSError):  # An interface that is down drops it.
                os.write(end, packet)


if __name__ == "__main__":
    interfaces = [open_interface(name) for name in sys.argv[2:]]
    if os.fork() == 0:
        relay(float(sys.argv[1]), interfaces)
