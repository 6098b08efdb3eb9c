"""Custom calls whose partitioning cannot be known here."""

from __future__ import annotations

from dataclasses import dataclass

from shardflow.hlo.module import Instruction, Module
from shardflow.hlo.shardings import SpecReader
from shardflow.model.mesh import Mesh

_CALLBACK = "CustomSPMDPartitioning"
# XLA's own, and those that JAX registers no partitioner for or that the worker registers itself.
_KNOWN = (
    "AllocateBuffer",
    "ApproxTopK",
    "LayoutConstraint",
    "MoveTo",
    "PartialReduce",
    "SPMD",
    "Sharding",
    "TopK",
    "annotate_device_placement",
    "lapack_",
    "mhlo.",
    "xla.sdy.",
    "xla_ffi_partitioned_python_",
    "xla_ffi_python_",
    "xla_python_",
)


@dataclass(frozen=True)
class Unknowable:
    tag: int | None
    reason: str
    phantom: bool
    """Whether what the worker did there is surely not what a real compile does."""


def unknowable_calls(module: Module, mesh: Mesh, *, callback_limit: int | None) -> list[Unknowable]:
    """`callback_limit` is the number of devices that the mesh exceeded, if `custom_partitioning` was skipped."""
    reader, found = SpecReader(mesh), []
    for call in module.instructions():
        if call.opcode != "custom-call":
            continue
        target = (call.attribute("custom_call_target") or "").strip('"')
        if target == _CALLBACK:
            if callback_limit is not None:
                reason = (
                    f"`custom_partitioning` is followed on up to {callback_limit:,} devices. What it communicates is "
                    "left out; analyse a smaller mesh to see it."
                )
                found.append(Unknowable(call.tag, reason, phantom=True))
        elif not target.startswith(_KNOWN) and "num_batch_dims" not in call.text and _touches_shards(call, reader):
            reason = (
                f"The custom call `{target}` is shown as XLA treats one that it doesn't know: every device runs all of "
                "it. If it has a partitioner of its own, that is wrong; call it inside `shard_map` to be sure."
            )
            found.append(Unknowable(call.tag, reason, phantom=False))
    return list(dict.fromkeys(found))


def _touches_shards(call: Instruction, reader: SpecReader) -> bool:
    return any(spec is None or any(spec) for each in (call, *call.operands) for spec in reader.specs(each))
