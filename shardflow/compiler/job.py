"""What the partitioner is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Job:
    module: bytes
    """StableHLO, as MLIR bytecode."""
    devices: int
    to_parameters: tuple[bool, ...]
    to_outputs: tuple[bool, ...]
    """Whether the compiler may choose the sharding of each parameter, and of each output."""
    use_shardy: bool
    axis_names: tuple[str, ...]
    call_back: Callable[..., Any]
    """Calls one of JAX's `custom_partitioning` hooks, by its name and with its arguments."""

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("module", "call_back")}
