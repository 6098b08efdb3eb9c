"""Cutting a diagram down to what can be laid out quickly and read."""

from __future__ import annotations

import dataclasses
import graphlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator

from shardflow.model import words
from shardflow.model.facts import Facts
from shardflow.model.sizes import bytes_of, format_bytes
from shardflow.model.traffic import traffic
from shardflow.render.diagram import Arrow, Box, Diagram, is_region

MAX_BOXES = 100
_MAX_ARROWS_IN = 12
_CONTRACTIONS = ("conv_general_dilated", "dot_general", "pallas_call", "ragged_dot_general")


def folded(diagram: Diagram, facts: Facts) -> Diagram:
    """A small program whole. Of a larger one, the boxes that matter most, with those that repeat drawn once."""
    boxes = [box for box in diagram.boxes if not _is_idle(box)]
    if len(boxes) <= MAX_BOXES:
        return Diagram(boxes, _arrows_between([[box] for box in boxes], diagram, all_shown=True))

    served = {arrow.target for arrow in diagram.arrows if arrow.source.kind == "reshard" and arrow.source.collectives}
    alike: dict[Hashable, list[Box]] = defaultdict(list)
    for box in boxes:
        if _rank(box, served) is not None:
            alike[_likeness(box, facts)].append(box)
    ranked = sorted(alike.values(), key=lambda group: (_rank(group[0], served), -_weight(group)))
    position = {box: index for index, box in enumerate(_in_flow_order(diagram))}
    groups = sorted(ranked[:MAX_BOXES], key=lambda group: position[group[0]])

    merged = {group[0]: dataclasses.replace(group[0], copies=len(group)) for group in groups}
    arrows = [
        Arrow(merged[arrow.source], merged[arrow.target], arrow.kind)
        for arrow in _arrows_between(groups, diagram, all_shown=False)
    ]
    note = "Folded: boxes that repeat are drawn once, and a dashed arrow passes through equations that are left out."
    if hidden := [each for group in ranked[MAX_BOXES:] for box in group for each in box.collectives]:
        sent = format_bytes(sum(map(traffic, hidden)))
        note += f" The cheapest {words.counted(len(hidden), 'collective')} ({sent} of traffic) are left out too."
    joined = {end for arrow in arrows for end in (arrow.source, arrow.target)}
    return Diagram([box for box in merged.values() if box in joined or box.collectives or not arrows], arrows, note)


def _is_idle(box: Box) -> bool:
    """A value that only passes out of a call is already drawn where it is made."""
    passing = box.kind == "crossing" and box.equation is not None and not is_region(box.equation)
    return passing and not (box.collectives or box.reshards or box.values[0].requested)


def _rank(box: Box, served: set[Box]) -> int | None:
    """Lower is kept first. None is never kept in a folded picture."""
    if box.collectives:
        return 0
    if box.kind == "equation" and box.equation and (box in served or box.equation.primitive in _CONTRACTIONS):
        return 1
    if box.kind in ("input", "output"):
        return 2 if box.kind == "input" else 3
    annotated = box.kind == "equation" and any(value.origin == "explicit" for value in box.values)
    return 4 if annotated or box.reshards else None


def _weight(group: list[Box]) -> int:
    sent = sum(traffic(each) for box in group for each in box.collectives)
    return sent or sum(bytes_of(value.shape, value.dtype) for box in group for value in box.values)


def _likeness(box: Box, facts: Facts) -> Hashable:
    """Equal for the copies of a box in each layer of a model."""
    region = None if box.region is None else facts.equations[box.region]
    return (
        box.kind,
        re.sub(r"\d+", "", box.title),
        box.equation and (facts.stacks[box.equation.stack][:3], box.equation.phase),
        region and (region.source, region.phase, region.length),
        tuple((value.shape, value.dtype, value.spec) for value in box.values),
        tuple((each.kind, each.axes, each.bytes, each.count) for each in box.collectives),
        tuple((each.before, each.after) for each in box.reshards),
    )


def _sources(diagram: Diagram) -> dict[Box, list[Box]]:
    sources: dict[Box, list[Box]] = {box: [] for box in diagram.boxes}
    for arrow in diagram.arrows:
        if arrow.kind != "back":
            sources[arrow.target].append(arrow.source)
    return sources


def _in_flow_order(diagram: Diagram) -> list[Box]:
    try:
        return list(graphlib.TopologicalSorter(_sources(diagram)).static_order())
    except graphlib.CycleError:  # only a report that was edited by hand
        return diagram.boxes


def _arrows_between(groups: list[list[Box]], diagram: Diagram, *, all_shown: bool) -> list[Arrow]:
    """Arrows between the first boxes of the groups, wherever data flows from one to another through no third.

    Sets of groups are bit masks, which keeps this linear in the size of the program.
    """
    number = {box: index for index, group in enumerate(groups) for box in group}
    sources = _sources(diagram)
    nearest: dict[Box, int] = defaultdict(int)
    direct, reaching = [0] * len(groups), [0] * len(groups)
    for box in _in_flow_order(diagram):
        for source in sources[box]:
            nearest[box] |= nearest[source]
        if (index := number.get(box)) is not None:
            reaching[index] |= nearest[box]
            direct[index] |= sum({1 << number[source] for source in sources[box] if source in number})
            nearest[box] = 1 << index

    heads = [group[0] for group in groups]
    if all_shown:
        arrows = [Arrow(heads[each], head) for head, mask in zip(heads, reaching, strict=True) for each in _bits(mask)]
        rounds = [arrow for arrow in diagram.arrows if arrow.kind == "back" and arrow.target in number]
        return arrows + [
            Arrow(heads[each], arrow.target, "back") for arrow in rounds for each in _bits(nearest[arrow.source])
        ]

    # Groups are in flow order. An arrow that a longer way already implies is clutter, unless it is direct.
    arrows, above = [], [0] * len(groups)
    for index, head in enumerate(heads):
        earlier = sorted((each for each in _bits(reaching[index]) if each < index), reverse=True)
        drawn = 0
        for each in earlier:
            is_direct = direct[index] >> each & 1
            if (is_direct or not above[index] >> each & 1) and drawn < _MAX_ARROWS_IN:
                arrows.append(Arrow(heads[each], head, "direct" if is_direct else "folded"))
                above[index] |= above[each] | 1 << each
                drawn += 1
    return arrows


def _bits(mask: int) -> Iterator[int]:
    return (index for index in range(mask.bit_length()) if mask >> index & 1)
