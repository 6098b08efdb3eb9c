"""Which entry of an old snapshot each entry of a new one is."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from shardflow.snapshot.model import Layout


class Entry(NamedTuple):
    key: str
    layout: Layout

    @property
    def name(self) -> str:
        """The key without its type and its number."""
        return re.sub(r"#\d+$", "", self.key.removesuffix(f": {self.layout.type}"))

    @property
    def family(self) -> str:
        return re.sub(r"\d+", "*", self.name)


class Pair(NamedTuple):
    old: Entry | None
    new: Entry | None
    many: int


# From the surest likeness to the loosest. A renamed variable keeps its layout, and a resharded one keeps its name.
_LIKENESSES: tuple[Callable[[Entry], Hashable], ...] = (
    lambda entry: (entry.name, entry.layout),
    lambda entry: (entry.family, entry.layout),
    lambda entry: (entry.key, entry.layout.type, entry.layout.names),
    lambda entry: (entry.family, entry.layout.type, entry.layout.names),
    lambda entry: entry.layout,
    lambda entry: (entry.family, entry.layout.type),
    lambda entry: entry.family,
    lambda entry: (entry.layout.type, entry.layout.names) if entry.layout.names else entry,
)


def paired(old: Mapping[str, Layout], new: Mapping[str, Layout]) -> Iterator[Pair]:
    """A folded entry may be shared out among several pairs."""
    before, after = (
        Counter(
            {Entry(key, dataclasses.replace(layout, count=1)): layout.count for key, layout in sorted(side.items())}
        )
        for side in (old, new)
    )
    for likeness in _LIKENESSES:
        waiting: dict[Hashable, list[Entry]] = {}
        for entry in +before:
            waiting.setdefault(likeness(entry), []).append(entry)
        for entry in +after:
            for match in waiting.get(likeness(entry), ()):
                if count := min(before[match], after[entry]):
                    before[match] -= count
                    after[entry] -= count
                    yield Pair(match, entry, count)
    yield from (Pair(entry, None, count) for entry, count in (+before).items())
    yield from (Pair(None, entry, count) for entry, count in (+after).items())
