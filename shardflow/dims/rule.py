"""A dimension rule, and its one-line notation."""

from __future__ import annotations

import functools
import itertools
import re
import string
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

Dim = tuple[str, ...]
"""The factors of one dimension, major first. Only a dimension that a reshape merges or splits has several."""

Operand = tuple[Dim, ...]


@dataclass(frozen=True)
class DimRule:
    """Dimensions that share a factor are the same dimension.

    A factor passes through unless it is in one of three sets. `reduce`: it is summed or otherwise combined away, so
    shards give partial results. `whole`: the op needs all of it on one device. `permute`: elements move along it or
    its size changes, so shards exchange their edges.
    """

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    reduce: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()
    permute: frozenset[str] = frozenset()
    sizes: tuple[tuple[str, int], ...] = ()
    """The size of each factor that is part of a compound dimension."""

    @functools.cached_property
    def text(self) -> str:
        def side(operands: tuple[Operand, ...]) -> str:
            return ", ".join(f"({' '.join('*'.join(dim) for dim in operand)})" for operand in operands)

        parts = [side(self.inputs), "->", side(self.outputs)]
        for name, factors in (("reduce", self.reduce), ("whole", self.whole), ("permute", self.permute)):
            if factors:
                parts.append(f"{name}={{{','.join(sorted(factors))}}}")
        if self.sizes:
            parts.append(f"sizes={{{','.join(f'{factor}:{size}' for factor, size in self.sizes)}}}")
        return " ".join(filter(None, parts))

    def __str__(self) -> str:
        return self.text


def make_rule(
    inputs: Iterable[Iterable[Hashable | list[Hashable]]],
    outputs: Iterable[Iterable[Hashable | list[Hashable]]],
    *,
    reduce: Iterable[Hashable] = (),
    whole: Iterable[Hashable] = (),
    permute: Iterable[Hashable] = (),
    sizes: Mapping[Hashable, int] | None = None,
) -> DimRule:
    """A rule whose factors are lettered in order of appearance.

    Each dimension is any hashable key, a list of keys for a compound dimension, or None for a dimension of its own.
    """
    letters: dict[Hashable, str] = {}

    def letter(key: Hashable) -> str:
        return letters.setdefault(object() if key is None else key, _letter(len(letters)))

    def side(operands: Iterable[Iterable[Hashable | list[Hashable]]]) -> tuple[Operand, ...]:
        return tuple(
            tuple(tuple(map(letter, dim)) if isinstance(dim, list) else (letter(dim),) for dim in operand)
            for operand in operands
        )

    def used(keys: Iterable[Hashable]) -> frozenset[str]:
        return frozenset(letters[key] for key in keys if key in letters)

    left, right = side(inputs), side(outputs)
    compound = {factor for operand in (*left, *right) for dim in operand if len(dim) > 1 for factor in dim}
    known = sorted((letters[key], size) for key, size in (sizes or {}).items() if letters.get(key) in compound)
    return DimRule(left, right, used(reduce), used(whole), used(permute), tuple(known))


def _letter(index: int) -> str:
    turn, place = divmod(index, 26)
    return string.ascii_lowercase[place] + (str(turn) if turn else "")


_SET = re.compile(r"(\w+)\s*=\s*\{([^{}]*)\}")
_FACTOR = re.compile(r"[^\W\d]\w*")


@functools.lru_cache(maxsize=4096)
def parse_rule(text: str) -> DimRule:
    """Read what `str(rule)` writes. Raises ValueError for anything else."""
    sets = {name: re.findall(r"[^\s,]+", members) for name, members in _SET.findall(text)}
    if unknown := sets.keys() - {"reduce", "whole", "permute", "sizes"}:
        raise ValueError(f"`{min(unknown)}` is not one of reduce, whole, permute and sizes")
    sides = _SET.sub("", text).split("->")
    if len(sides) != 2:
        raise ValueError("it needs exactly one `->`")
    inputs, outputs = (tuple(map(_parse_operand, side.split(","))) if side.strip() else () for side in sides)
    sizes = []
    for entry in sets.get("sizes", ()):
        factor, _, size = entry.partition(":")
        if not size.isdecimal():
            raise ValueError(f"`{entry}` should be a factor and its size, such as `a:4`")
        sizes.append((factor, int(size)))
    reduce, whole, permute = (frozenset(sets.get(name, ())) for name in ("reduce", "whole", "permute"))
    if stray := (reduce | whole | permute | dict(sizes).keys()) - factors_of((*inputs, *outputs)):
        raise ValueError(f"`{min(stray)}` is in no operand or result")
    return DimRule(inputs, outputs, reduce, whole, permute, tuple(sorted(sizes)))


def _parse_operand(text: str) -> Operand:
    text = text.strip()
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    dims = tuple(tuple(word.split("*")) for word in re.sub(r"\s*\*\s*", "*", text).split())
    for factor in itertools.chain(*dims):
        if not _FACTOR.fullmatch(factor):
            raise ValueError(f"`{factor}` is not the name of a factor")
    return dims


def factors_of(operands: Sequence[Operand]) -> set[str]:
    return {factor for operand in operands for dim in operand for factor in dim}
