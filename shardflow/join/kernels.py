"""The report's entry for each product, convolution and opaque kernel."""

from __future__ import annotations

from shardflow.hlo.kernels import kernels_in, target_of
from shardflow.hlo.loops import RunCounts
from shardflow.hlo.module import Module
from shardflow.hlo.shapes import bytes_in
from shardflow.model.values import Kernel
from shardflow.outline import Outline


def kernels_of(module: Module, counts: RunCounts, outline: Outline) -> tuple[Kernel, ...]:
    found = []
    for instruction, flops in kernels_in(module):
        step = None if instruction.tag is None else outline.steps[instruction.tag]
        name = (step.label or step.primitive) if step else target_of(instruction) or instruction.opcode
        size = sum(bytes_in(each.shape) for each in (instruction, *instruction.operands))
        count = counts.of(instruction.computation)
        found.append(Kernel(name, flops, size, count, instruction.tag, outline.source_of(step)))
    return tuple(sorted(found, key=lambda each: each.equation or 0))
