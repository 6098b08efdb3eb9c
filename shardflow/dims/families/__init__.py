"""The built-in rules, one module for each family of primitives."""

from shardflow.dims.families import (
    collectives,
    contractions,
    custom,
    elementwise,
    indexing,
    linalg,
    random,
    reductions,
    shapes,
)

__all__ = [
    "collectives",
    "contractions",
    "custom",
    "elementwise",
    "indexing",
    "linalg",
    "random",
    "reductions",
    "shapes",
]
