"""Where a rank's tensor of experts lies in the whole."""

import itertools
from typing import NamedTuple


class Place(NamedTuple):
    ids: tuple[int, ...]
    """The tensor's experts: all of `held`, unless FSDP2 has cut them further."""
    held: tuple[int, ...]
    start: tuple[int, ...]
    """In the other dimensions."""
    whole: tuple[int, ...]

    def alone(self) -> "Place":
        """The same tensor, if its rank's experts were all that there are."""
        rows, first = tuple(range(len(self.held))), self.held.index(self.ids[0]) if self.ids else 0
        return Place(rows[first:][: len(self.ids)], rows, self.start, (len(rows), *self.whole[1:]))

    def runs(self) -> dict[int, slice]:
        """The tensor's rows for each run of consecutive ids, by the run's first id. With no experts
        it is an empty run past the end, so that a checkpoint still has its key."""
        ids = self.ids
        firsts = [row for row in range(len(ids)) if row == 0 or ids[row] != ids[row - 1] + 1]
        runs = {ids[a]: slice(a, b) for a, b in itertools.pairwise([*firsts, len(ids)])}
        return runs or {self.whole[0]: slice(0, 0)}

    def window(self, shape: tuple[int, ...]) -> tuple[slice, ...]:
        """The part of one expert that a tensor of this shape holds."""
        return tuple(slice(a, a + n) for a, n in zip(self.start, shape[1:], strict=True))
