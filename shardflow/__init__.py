"""A static sharding analyzer for JAX.

The names in `__all__` are the whole public API. They load on first use, so importing this package imports no JAX.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardflow.analysis import analyze, eval_names
    from shardflow.arrays.named_array import NamedArray, named
    from shardflow.capture.marker import name_dims
    from shardflow.config import Config
    from shardflow.dims.lookup import register_rule
    from shardflow.errors import ShardflowError
    from shardflow.golden import diff
    from shardflow.hardware import Hardware
    from shardflow.program import Program
    from shardflow.report import Report, load
    from shardflow.splits.trying import sweep

__all__ = [
    "Config",
    "Hardware",
    "NamedArray",
    "Program",
    "Report",
    "ShardflowError",
    "analyze",
    "diff",
    "eval_names",
    "load",
    "name_dims",
    "named",
    "register_rule",
    "sweep",
]

_HOMES = {
    "Config": "config",
    "Hardware": "hardware",
    "NamedArray": "arrays.named_array",
    "Program": "program",
    "Report": "report",
    "ShardflowError": "errors",
    "analyze": "analysis",
    "diff": "golden",
    "eval_names": "analysis",
    "load": "report",
    "name_dims": "capture.marker",
    "named": "arrays.named_array",
    "register_rule": "dims.lookup",
    "sweep": "splits.trying",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("shardflow.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardflow' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardflow.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
