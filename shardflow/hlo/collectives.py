"""The instructions that communicate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardflow.hlo.groups import Group, group_of
from shardflow.hlo.module import Instruction, Module
from shardflow.model.mesh import Mesh
from shardflow.model.values import COLLECTIVE_KINDS

OPCODES = frozenset(COLLECTIVE_KINDS)


class Transfer(NamedTuple):
    """What the text alone says of a collective."""

    instruction: Instruction
    group: Group
    dtype: str
    bytes: int


def communicates(instruction: Instruction) -> bool:
    """True for the known collectives, and for any other instruction that names the devices it exchanges data with."""
    if instruction.opcode in OPCODES:
        return True
    if instruction.opcode == "send":
        return instruction.attribute("is_host_transfer") != "true"
    return ", replica_groups=" in instruction.text or ", source_target_pairs=" in instruction.text


def transfers(module: Module, mesh: Mesh) -> Iterator[Transfer]:
    for instruction in filter(communicates, module.instructions()):
        # The other operands of a ragged all-to-all are the buffer that it fills and its offsets.
        sent = instruction.operands[:1] if instruction.opcode == "ragged-all-to-all" else instruction.operands
        operands = [array for operand in sent for array in operand.arrays]
        size = max(sum(array.bytes for array in arrays) for arrays in (operands, instruction.arrays))
        largest = max((*operands, *instruction.arrays), key=lambda array: array.bytes)
        yield Transfer(instruction, group_of(instruction, mesh), largest.dtype, size)


def scattering_slices(transfer: Transfer) -> list[Instruction]:
    """The slices by which each device keeps only its own share of an all-reduce, if nothing else reads the result."""
    slices, pending = [], [transfer.instruction]
    while pending:
        current = pending.pop()
        if current.is_root:
            return []
        for user in current.users:
            if user.opcode in ("bitcast", "convert", "copy", "pad", "reshape", "transpose"):
                pending.append(user)
            elif user.opcode == "dynamic-slice" and user.operands[0] is current and _by_device(user):
                whole, share = (math.prod(each.arrays[0].shape) for each in (current, user))
                if whole < share * transfer.group.size:
                    return []
                slices.append(user)
            else:
                return []
    return slices


def _by_device(dynamic_slice: Instruction) -> bool:
    pending, seen = dynamic_slice.operands[1:], set()
    while pending:
        current = pending.pop()
        if current.opcode == "partition-id":
            return True
        if current not in seen and current.opcode not in ("get-tuple-element", "parameter"):
            seen.add(current)
            pending.extend(current.operands)
    return False
