"""The table of rules. Each module of `families` adds its primitives to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardflow.dims.rule import DimRule
from shardflow.model.mesh import Shape


class Op(NamedTuple):
    """What a rule may know of an equation."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    params: Mapping[str, Any]


RuleMaker = Callable[[Op], DimRule | None]

RULES: dict[str, RuleMaker] = {}


def rule_for(*primitives: str) -> Callable[[RuleMaker], RuleMaker]:
    """Register a function for the primitives named in space-separated strings."""

    def register(maker: RuleMaker) -> RuleMaker:
        RULES.update(dict.fromkeys(" ".join(primitives).split(), maker))
        return maker

    return register


def dims_of(shape: Shape) -> list[Any]:
    """One factor for each dimension, keyed by its position."""
    return list(range(len(shape)))


def unrelated(shape: Shape) -> list[Any]:
    """Dimensions that are the same as no other."""
    return [None] * len(shape)
