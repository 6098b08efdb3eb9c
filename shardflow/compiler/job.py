"""What the partitioner is given, and what it gives back."""

from __future__ import annotations

from dataclasses import asdict, dataclass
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

    @property
    def calls_back(self) -> bool:
        """Whether the partitioner has to call a `custom_partitioning` function in this process."""
        return b"CustomSPMDPartitioning" in self.module

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "module"}


@dataclass(frozen=True, repr=False)
class Partitioned:
    before: str
    """HLO text with a sharding on each instruction."""
    after: str
    """The same for one device, with collectives."""
    log: str = ""
    callback_limit: int | None = None
    """Set when the mesh has more devices than this, so that `custom_partitioning` functions were not called."""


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
