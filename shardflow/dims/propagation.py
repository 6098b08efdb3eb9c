"""Carrying names through a program by its rules.

Names first go forward from where they were written. Only those can conflict, which is why an unnamed dimension matches
anything. Then they go both ways, nearest first, into whatever is still unnamed. A dimension changes at most twice, so
the time is linear in the size of the program.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardflow.dims.labels import Label, merged, resized, split
from shardflow.dims.rule import DimRule, Operand
from shardflow.model.mesh import Shape


class Tie(NamedTuple):
    """Values, by their ids, whose dimensions a rule relates."""

    rule: DimRule
    inputs: Sequence[int]
    outputs: Sequence[int]
    equation: int
    aligns: bool
    """Whether the user chose to line these up. JAX's own backward pass cannot be a mistake of theirs."""
    joins: bool = False
    """Whether the output has other sources too, as a loop's carry and a logical constraint have."""


class Clash(NamedTuple):
    equation: int
    first: Label
    second: Label


Differ = Callable[[Label, Label], bool]


class Propagation:
    def __init__(self, shapes: Sequence[Shape], ties: Sequence[Tie], mirrors: Mapping[int, Sequence[int]]) -> None:
        """`ties` are in the order of the dataflow. `mirrors` has, for a gradient, the values that it may be that of."""
        self._shapes, self._ties, self._mirrors = shapes, ties, mirrors
        self.labels: list[list[Label | None]] = [[None] * len(shape) for shape in shapes]
        self._agreed: dict[int, list[Label | None]] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._makers: dict[int, list[int]] = defaultdict(list)
        for index, tie in enumerate(ties):
            for table, values in ((self._readers, tie.inputs), (self._makers, tie.outputs)):
                for value in values:
                    if shapes[value]:
                        table[value].append(index)

    def run(self, differ: Differ) -> list[Clash]:
        """Fill in `labels` from those that are set, and return the conflicts."""
        self._forward(differ)
        clashes = [clash for tie in self._ties if tie.aligns for clash in self._clashes(tie, differ)]
        self._both_ways(value for value, labels in enumerate(self.labels) if any(labels))
        self._agreed.clear()
        self._both_ways([value for value in self._mirrors if self._reflect(value)])
        return clashes

    def _forward(self, differ: Differ) -> None:
        pending, queued = list(range(len(self._ties))), [True] * len(self._ties)
        while pending:
            index = heapq.heappop(pending)
            queued[index], tie = False, self._ties[index]
            changed = [value for value in tie.outputs if value in self._mirrors and self._reflect(value)]
            chosen = {}
            for factor, offers in self._offers(tie.rule, tie.inputs, tie.rule.inputs).items():
                if label := self._choose(tie, factor, offers):
                    # One mistake is one conflict: what comes of it is not firm.
                    doubted = not tie.aligns or any(_clash(label, other, differ) for other in offers)
                    doubted = doubted or (_is_end_to_end(tie, factor) and len(offers) < len(tie.inputs))
                    chosen[factor] = label._replace(firm=False) if doubted and label.firm else label
            changed += self._assign(tie.rule, tie.outputs, tie.rule.outputs, chosen)
            for reader in (reader for value in changed for reader in self._readers[value]):
                if not queued[reader]:
                    queued[reader] = True
                    heapq.heappush(pending, reader)

    def _both_ways(self, start: Iterable[int]) -> None:
        pending, queued = deque[int](), set[int]()

        def wake(values: Iterable[int]) -> None:
            for value in values:
                fresh = [index for index in (*self._makers[value], *self._readers[value]) if index not in queued]
                queued.update(fresh)
                pending.extend(fresh)

        wake(start)
        while pending:
            index = pending.popleft()
            tie = self._ties[index]
            values, dims = (*tie.outputs, *tie.inputs), tie.rule.outputs + tie.rule.inputs
            if not all(label and label.text for value in values for label in self.labels[value]):
                offers = self._offers(tie.rule, values, dims)
                chosen = {f: label for f, each in offers.items() if (label := self._choose(tie, f, each))}
                wake(self._assign(tie.rule, tie.outputs, tie.rule.outputs, chosen))
                siblings = self._offers(tie.rule, tie.inputs, tie.rule.inputs) if tie.rule.permute else ()
                chosen = {f: label for f, label in chosen.items() if not (f in siblings and _is_end_to_end(tie, f))}
                wake(self._assign(tie.rule, tie.inputs, tie.rule.inputs, chosen))
            queued.discard(index)

    def _offers(self, rule: DimRule, values: Sequence[int], dims: Sequence[Operand]) -> dict[str, list[Label]]:
        """The labels that each factor has among `values`, those of larger arrays first: a bias has the least say."""
        offers: dict[str, list[Label]] = defaultdict(list)
        pairs = [(value, operand) for value, operand in zip(values, dims, strict=True) if any(self.labels[value])]
        if len(pairs) > 1:
            pairs.sort(key=lambda pair: -math.prod(self._shapes[pair[0]]))
        for value, operand in pairs:
            for dim, label in zip(operand, self.labels[value], strict=True):
                if label is not None and len(dim) == 1:
                    offers[dim[0]].append(label)
                elif label is not None:
                    for factor, piece in zip(dim, split(label, rule.sizes_of(dim)), strict=True):
                        if piece is not None:
                            offers[factor].append(piece)
        return offers

    def _choose(self, tie: Tie, factor: str, offers: list[Label]) -> Label | None:
        if len(offers) == 1:
            return offers[0]
        if factor in tie.rule.permute and len({label.text for label in offers if label.text}) > 1:
            # An update to a cache is still the cache. Two different things end to end are neither of them.
            whole = self._shapes[tie.outputs[0]]
            return offers[0] if self._shapes[tie.inputs[0]] == whole else None
        return max(offers, key=lambda label: (label.text is not None, label.firm, len(label.parts) == 1))

    def _assign(
        self, rule: DimRule, values: Sequence[int], dims: Sequence[Operand], chosen: Mapping[str, Label]
    ) -> list[int]:
        changed = []
        for value, operand in zip(values, dims, strict=True) if chosen else ():
            labels, before = self.labels[value], tuple(self.labels[value])
            for position, dim in enumerate(operand):
                if (old := labels[position]) and old.text:
                    continue
                if len(dim) > 1:
                    new = merged(zip(map(chosen.get, dim), rule.sizes_of(dim), strict=True))
                else:
                    new = resized(chosen[dim[0]], self._shapes[value][position]) if dim[0] in chosen else None
                if new and (old is None or new.text):
                    labels[position] = new
            if tuple(labels) != before:
                changed.append(value)
        return changed

    def _reflect(self, gradient: int) -> bool:
        """Give a gradient the names on which all its possible primals agree."""
        primals = self._mirrors[gradient]
        if id(primals) not in self._agreed:
            self._agreed[id(primals)] = [
                first if first and all(each and each.parts == first.parts for each in rest) else None
                for first, *rest in zip(*(self.labels[primal] for primal in primals), strict=True)
            ]
        labels, changed = self.labels[gradient], False
        for position, (old, new) in enumerate(zip(labels, self._agreed[id(primals)], strict=True)):
            if new and (old is None or (new.text and not old.text)):
                labels[position], changed = new, True
        return changed

    def _clashes(self, tie: Tie, differ: Differ) -> Iterator[Clash]:
        if len(tie.inputs) < 2 and not tie.joins:
            return
        values, dims = tuple(tie.inputs), tie.rule.inputs
        if tie.joins:
            values, dims = (*tie.outputs, *values), tie.rule.outputs + dims
        for factor, offers in self._offers(tie.rule, values, dims).items():
            first, *others = [label for label in offers if label.firm and label.text] or offers
            if factor not in tie.rule.permute:
                yield from (Clash(tie.equation, first, other) for other in others if _clash(first, other, differ))


def _is_end_to_end(tie: Tie, factor: str) -> bool:
    """In a concatenation, one operand's name says nothing of another's."""
    operands = tie.rule.inputs
    return factor in tie.rule.permute and len(operands) > 1 and all((factor,) in operand for operand in operands)


def _clash(first: Label, second: Label, differ: Differ) -> bool:
    """`heads*head_dim` may well be what another array calls `embed`, so only names of one form are compared."""
    if not (first.firm and second.firm and first.text and second.text) or first.text == second.text:
        return False
    alike = first.size == second.size > 1 and first.text.count("*") == second.text.count("*")
    return alike and differ(first, second)
