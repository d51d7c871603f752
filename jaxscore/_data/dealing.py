"""Deal each process's rows to its own devices, so that a pass moves none between hosts."""

import jax
import numpy as np
from jax.sharding import Mesh

from .rows import Rows
from .scattered import RowNumbers, scattered_in, take_own


class Deal:
    """Each device has a hand of row numbers. Rows of weight 0 are left out, and −1 marks a gap."""

    def __init__(self, rows: Rows, hands: list[RowNumbers]):
        self._rows, self._hands = rows, hands
        self.size = len(hands) * max(map(len, hands))
        self._filler = rows.take(max(hands, key=len)[:1])

    def numbers(self, first: int, size: int) -> RowNumbers:
        """`size` places from `first` on, of which each device in turn has an equal part."""
        start, each = first // len(self._hands), size // len(self._hands)
        parts = (hand[start : start + each] for hand in self._hands)
        return np.concatenate([np.pad(p, (0, each - len(p)), constant_values=-1) for p in parts])

    def places(self) -> RowNumbers:
        """Where each row is among all the `numbers`."""
        numbers, places = self.numbers(0, self.size), np.zeros(self._rows.size, np.int32)
        places[numbers[numbers >= 0]] = np.flatnonzero(numbers >= 0)
        return places

    def read(self, part: RowNumbers) -> Rows:
        """The part of a device of this process, with a real row in each gap."""
        rows, gaps = take_own(self._rows, part[part >= 0]), np.count_nonzero(part < 0)
        return jax.tree.map(lambda a, b: np.concatenate([a, b.repeat(gaps, 0)]), rows, self._filler)


def deal(rows: Rows, mesh: Mesh | None) -> Deal | None:
    """None unless the rows are scattered over processes that all have devices in the mesh."""
    if mesh is None or (spread := scattered_in(rows)) is None:
        return None
    used, hosts = rows.used().astype(np.int32), np.array([d.process_index for d in mesh.devices])
    if not np.isin(owners := spread.owner(used), hosts).all():
        return None
    hands = {}
    for host in np.unique(hosts):
        places = np.flatnonzero(hosts == host)
        hands.update(zip(places, np.array_split(used[owners == host], len(places)), strict=True))
    return Deal(rows, [hands[place] for place in range(len(hosts))])
