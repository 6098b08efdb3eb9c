"""The name of one dimension, as reshapes merge and split it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Part(NamedTuple):
    """`size` elements' worth of a dimension of size `whole`, after `before` elements' worth of more major pieces."""

    name: str | None
    size: int
    whole: int
    before: int = 1


Parts = tuple[Part, ...]


class Label(NamedTuple):
    parts: Parts
    text: str | None
    """None while any part is unnamed or only a piece. Such a label is kept, since a later reshape may complete it."""
    origin: int
    """The annotation that it comes from."""
    firm: bool
    """Whether it came straight forward from the annotation. Only firm labels can conflict."""

    @property
    def size(self) -> int:
        return math.prod(part.size for part in self.parts)


class MergedName(str):
    """A name such as `batch*time` that remembers the size of each part, and so splits back exactly."""

    parts: Parts


def label_of(parts: Parts, origin: int, *, firm: bool) -> Label | None:
    names = [part.name for part in parts if part.name is not None]
    if not names:
        return None
    if len(names) < len(parts) or any(part.size != part.whole for part in parts):
        return Label(parts, None, origin, firm)
    if len(names) == 1:
        return Label(parts, names[0], origin, firm)
    text = MergedName("*".join(names))
    text.parts = parts
    return Label(parts, text, origin, firm)


def declared(name: str, size: int, origin: int) -> Label:
    if isinstance(name, MergedName) and math.prod(part.size for part in name.parts) == size:
        return Label(name.parts, name, origin, True)
    return Label((Part(str(name), size, size),), str(name), origin, True)


def resized(label: Label, size: int) -> Label | None:
    """A slice or a padding of `time` is still `time`. One of a mere piece is nothing."""
    if label.size == size:
        return label
    return None if label.text is None else declared(str(label.text), size, label.origin)._replace(firm=label.firm)


def split(label: Label, sizes: Sequence[int]) -> list[Label | None]:
    """The label of each factor of a dimension."""
    if len(label.parts) == 1 and label.text and len(names := label.text.split("*")) == len(sizes):
        pieces: list[Parts] = [(Part(name, size, size),) for name, size in zip(names, sizes, strict=True)]
    else:
        pieces = _pieces(label.parts, sizes)
    found = [label_of(piece, label.origin, firm=label.firm) for piece in pieces]
    return found + [None] * (len(sizes) - len(found))


def _pieces(parts: Parts, sizes: Sequence[int]) -> list[Parts]:
    """As many factors, from the major end, as line up with the parts."""
    rest, pieces = list(parts), list[Parts]()
    for room in sizes:
        piece = []
        while room > 1:
            if not rest or not rest[0].size or (room % rest[0].size and rest[0].size % room):
                return pieces
            part = rest.pop(0)
            if part.size > room:
                rest.insert(0, part._replace(size=part.size // room, before=part.before * room))
                part = part._replace(size=room)
            piece.append(part)
            room //= part.size
        pieces.append(tuple(piece))
    return pieces


def merged(factors: Iterable[tuple[Label | None, int]]) -> Label | None:
    """The label of a dimension, from the label and the size of each of its factors."""
    parts: list[Part] = []
    known = []
    for label, size in factors:
        if label is None or label.size != size:
            parts += [Part(None, size, size)] if size != 1 else []
            continue
        known.append(label)
        for part in label.parts:
            last = parts[-1] if parts else None
            if last and last[::2] == part[::2] and last.before * last.size == part.before > 1:
                parts[-1] = last._replace(size=last.size * part.size)
            else:
                parts.append(part)
    return label_of(tuple(parts), known[0].origin, firm=all(label.firm for label in known)) if known else None
