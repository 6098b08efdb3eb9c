"""What the partitioner is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardflow.errors import ShardflowError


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


@dataclass(frozen=True, repr=False)
class Partitioned:
    before: str
    """HLO text with a sharding on each instruction."""
    after: str
    """The same for one device, with collectives."""
    log: str = ""


def is_partitioned(folder: Path) -> bool:
    """A dump is whole only when the next pass has begun to write its own."""
    return any(folder.glob("*after_control-dep-rewriter*"))


def read_dumps(folder: Path) -> tuple[str, str]:
    def read(stage: str) -> str:
        paths = sorted(folder.glob(f"*.{stage}_spmd-partitioning*.txt"))
        if not paths:
            raise ShardflowError(
                f"The compiler wrote no module {stage} partitioning, so nothing can be said about this program. "
                "Check that the temporary folder has space, and that this version of jaxlib is supported."
            )
        return paths[0].read_text(encoding="utf-8", errors="replace")

    return read("before"), read("after")
