"""The instructions that do the arithmetic, and how many FLOPs each takes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from shardflow.hlo.devices import numbers
from shardflow.hlo.module import Instruction, Module

MARKERS = ("LayoutConstraint", "MoveTo", "SPMD", "Sharding", "annotate_device_placement", "xla.sdy.")
"""How the targets of the custom calls that only hand their operand on start."""
_CALLBACKS = ("xla_ffi_partitioned_python_", "xla_ffi_python_", "xla_python_")
LIGHT_CALLS = (*MARKERS, *_CALLBACKS, "AllocateBuffer", "ApproxTopK", "PartialReduce", "TopK", "mhlo.")
_OPCODES = frozenset(
    {"cholesky", "convolution", "custom-call", "dot", "fft", "ragged-dot", "scaled-dot", "triangular-solve"}
)
_STATED = re.compile(r'cost_estimate\\?(?:"|22): ?\{[^}]*?flops\\?(?:"|22): ?"?(\d+)')


def target_of(call: Instruction) -> str:
    return (call.attribute("custom_call_target") or "").strip('"')


def kernels_in(module: Module) -> Iterator[tuple[Instruction, int | None]]:
    """Each with its FLOPs for one run, or None where they are not known."""
    for instruction in module.instructions():
        if instruction.opcode in _OPCODES and not (
            instruction.opcode == "custom-call" and target_of(instruction).startswith(LIGHT_CALLS)
        ):
            yield instruction, _flops(instruction)


def _flops(instruction: Instruction) -> int | None:
    if instruction.opcode == "custom-call":  # a Pallas kernel may state its own
        return int(stated[1]) or None if (stated := _STATED.search(instruction.text)) else None
    if instruction.opcode == "convolution":
        return _convolution(instruction)
    return _product(instruction) if instruction.opcode.endswith("dot") else None


def _product(dot: Instruction) -> int:
    """Each element of the left operand meets each column of the right, in a ragged product those of just one group."""
    left, right = (operand.arrays[0].shape for operand in dot.operands[:2])
    shared = {
        dim for role in ("contracting", "batch", "group") for dim in numbers(dot.attribute(f"rhs_{role}_dims") or "")
    }
    return 2 * math.prod(left) * math.prod(size for dim, size in enumerate(right) if dim not in shared)


def _convolution(convolution: Instruction) -> int:
    """Padding counts. The zeros that a transposed convolution puts between its inputs do not."""
    labels = (convolution.attribute("dim_labels") or "").partition("_")[2].partition("-")[0]
    window = zip(convolution.operands[1].arrays[0].shape, labels, strict=True)
    spread = re.search(r"lhs_dilate=([\dx]+)", convolution.attribute("window") or "")
    products = math.prod(convolution.arrays[0].shape) * math.prod(size for size, label in window if label != "o")
    return 2 * products // math.prod(numbers(spread[1]) if spread else ())
