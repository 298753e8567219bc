"""What backward needs is saved, unless the policy says how to get it again."""

from typing import NamedTuple


class Policy(NamedTuple):
    regather: bool = False  # gathered weights are dropped after forward, and gathered again
    selective: bool = False  # blocks keep only their products' results, and what lies between those runs again
    recomputed: frozenset[str] = frozenset()  # the blocks that keep nothing, and run again whole

    @property
    def recomputes(self) -> bool:
        return self.selective or bool(self.recomputed)

    @property
    def blocks(self) -> list[str]:
        """Those that are recomputed, by their numbers."""
        return sorted(self.recomputed, key=lambda block: (len(block), block))
