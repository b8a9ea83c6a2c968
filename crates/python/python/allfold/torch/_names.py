"""Names for process groups, which all their members agree on."""

import zlib
from collections import Counter

_LISTED_RANKS = 8


class GroupNames:
    """Names groups by their ranks.

    Torch's own names count every group that a rank has made, so after `use_local_synchronization` they
    differ between members.
    """

    def __init__(self) -> None:
        self._made: Counter[str] = Counter()

    def next(self, ranks: list[int]) -> str:
        """The name of a new group of `ranks`: `[0, 2]`, then `[0, 2] #2`."""
        name = str(ranks)
        if len(ranks) > _LISTED_RANKS:
            name = f"[{ranks[0]}, {ranks[1]}, ..., {ranks[-1]}] {zlib.crc32(name.encode()):08x}"
        self._made[name] += 1
        return name if self._made[name] == 1 else f"{name} #{self._made[name]}"
