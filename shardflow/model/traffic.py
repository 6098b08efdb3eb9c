"""Traffic: the bytes that one device sends in one call of the program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from shardflow.model.mesh import Axes
from shardflow.model.values import Collective

# How often the data goes round a ring. A device keeps its own share, so each round sends (n - 1) / n of it.
_ROUNDS = {"all-gather": 1, "reduce-scatter": 1, "all-to-all": 1, "ragged-all-to-all": 1, "all-reduce": 2}


def sent_once(collective: Collective) -> int:
    """The bytes that one device sends each time that the collective runs."""
    size = collective.group_size
    if size == 1:
        return 0
    rounds = _ROUNDS.get(collective.kind)
    return collective.bytes if rounds is None else -(-rounds * collective.bytes * (size - 1) // size)


def traffic(collective: Collective) -> int:
    """The bytes that one device sends in one call. A loop of unknown length counts as one trip."""
    return sent_once(collective) * (1 if collective.count is None else collective.count)


@dataclass(frozen=True)
class Total:
    kind: str
    axes: Axes
    instructions: int
    runs: int
    traffic: int
    open_ended: bool
    """Whether a loop of unknown length may add to `runs` and `traffic`."""


def totals(collectives: Iterable[Collective]) -> list[Total]:
    """One total for each kind and set of mesh axes, largest first."""
    groups: dict[tuple[str, Axes], list[Collective]] = defaultdict(list)
    for collective in collectives:
        groups[collective.kind, collective.axes].append(collective)
    found = [
        Total(
            kind,
            axes,
            instructions=len(group),
            runs=sum(1 if each.count is None else each.count for each in group),
            traffic=sum(map(traffic, group)),
            open_ended=any(each.count is None for each in group),
        )
        for (kind, axes), group in groups.items()
    ]
    return sorted(found, key=lambda total: (-total.traffic, total.kind, total.axes))
