"""A static sharding analyzer for JAX.

The names in `__all__` are the whole public API. They load on first use, so importing this package imports no JAX.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardflow.analysis import analyze
    from shardflow.errors import ShardflowError
    from shardflow.program import Program
    from shardflow.report import Report, load

__all__ = ["Program", "Report", "ShardflowError", "analyze", "load"]

_HOMES = {
    "Program": "program",
    "Report": "report",
    "ShardflowError": "errors",
    "analyze": "analysis",
    "load": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardflow' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardflow.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
