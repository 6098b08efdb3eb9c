"""Which values of a partitioned module will have memory of their own, once the compiler has fused what it can.

An elementwise op, a slice or a broadcast is computed inside whatever reads it. It is stored only if that would keep
more in memory than storing it does, or if a reader needs a real array, as a collective does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardflow.hlo.brackets import items
from shardflow.hlo.collectives import OPCODES
from shardflow.hlo.kernels import MARKERS, target_of
from shardflow.hlo.loops import slot_of
from shardflow.hlo.module import Computation, Instruction, Module
from shardflow.hlo.shapes import Array, arrays_in, bytes_in

VIEWS = frozenset({"bitcast", "bitcast-convert", "copy", "reshape", "transpose"})
_SHIFTS = frozenset({"concatenate", "pad", "reverse"})
_READS_FUSED = frozenset({"convolution", "dot", "reduce", "reduce-window"})
UPDATES = frozenset({"dynamic-update-slice", "scatter"})
_CALLS = frozenset({"call", "conditional", "while"})
_OPAQUE = frozenset(
    {"cholesky", "custom-call", "fft", "gather", "opt-barrier", "ragged-dot", "rng-bit-generator", "scaled-dot"}
    | {"select-and-scatter", "sort", "topk", "triangular-solve"}
)
_UNFUSED = _READS_FUSED | UPDATES | _OPAQUE | OPCODES | _CALLS | {"get-tuple-element", "parameter", "tuple"}
_RECOMPUTED = 1.25
"""A value with several readers is computed in each of them, if what it is made from is at most this much larger."""

OnHost = Callable[[Instruction], Sequence[int]]
"""The size of each of an instruction's arrays that goes to the host."""


@dataclass(eq=False, slots=True, repr=False)
class Buffer:
    array: Array
    size: int
    instruction: Instruction
    slot: int = 0
    """Which of the instruction's arrays it is."""
    maker: Op | None = None
    readers: list[Op] = field(default_factory=list)


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """What the compiler runs as one piece."""

    instruction: Instruction
    reads: tuple[Buffer, ...]
    makes: list[Buffer]
    reusable: Sequence[Buffer]
    """Those that it reads and can write its result over."""
    is_lazy: bool
    """Whether it waits until something needs it, wherever it stands in the program."""
    operands: Sequence[Sequence[Buffer]] = ()
    """For a call, loop or conditional, the arrays of each operand."""


class _Value(NamedTuple):
    sources: tuple[Buffer, ...]
    """If it is stored, a buffer for each of its arrays. If not, those that it is computed from."""
    is_stored: bool
    private: int
    """The bytes of the sources that nothing else reads."""
    is_shifted: bool = False
    """Whether an element comes from other places in the sources, which it therefore cannot overwrite."""


_NOTHING = _Value((), False, 0)


@dataclass
class Plan:
    parameters: list[Buffer]
    ops: list[Op]
    results: tuple[Buffer, ...]


def plan_of(computation: Computation, module: Module, on_host: OnHost) -> Plan:
    return _Planner(module, on_host).plan(computation)


def carried_slots(loop: Instruction, module: Module) -> list[bool]:
    """For each array of a loop's state, whether the body changes it."""
    root = module.callee(loop, "body").root
    assert root is not None
    if root.opcode != "tuple":
        return [True] * len(loop.arrays)
    return [slot_of(result) != index for index, result in enumerate(root.operands) for _ in result.arrays]


@functools.lru_cache(maxsize=256)
def _offsets(shape: str) -> tuple[int, ...]:
    return (0, *itertools.accumulate(len(arrays_in(element)) for element in items(shape)))


class _Planner:
    def __init__(self, module: Module, on_host: OnHost) -> None:
        self._module, self._on_host = module, on_host
        self._values: dict[Instruction, _Value] = {}
        self._ops: list[Op] = []

    def plan(self, computation: Computation) -> Plan:
        values = self._values
        for each in computation.instructions:
            values[each] = self._value(each) if each.opcode in _UNFUSED else self._fusible(each)
        assert computation.root is not None
        results = self._stored(computation.root)
        return Plan([buffer for each in computation.parameters for buffer in values[each].sources], self._ops, results)

    def _fusible(self, instruction: Instruction) -> _Value:
        values, operands = self._values, instruction.operands
        if not operands:
            return _NOTHING
        if len(operands) == 1:
            sources, is_stored, private, is_shifted = values[operands[0]]
            private = private if len(operands[0].users) == 1 else 0
            if not sources or (is_stored and instruction.opcode in VIEWS):
                return _Value(sources, is_stored, private)
        else:
            sources, is_shifted = self._sources(operands), any(values[each].is_shifted for each in operands)
            private = sum([values[each].private for each in operands if len(each.users) == 1])
        is_shifted = is_shifted or instruction.opcode in _SHIFTS
        size = bytes_in(instruction.shape)
        is_shared = len(instruction.users) > 1 and len(set(instruction.users)) > 1
        if size < private or (is_shared and sum([each.size for each in sources]) > size * _RECOMPUTED):
            return self._run(instruction, sources, () if is_shifted else sources)
        if instruction.is_tuple or (size and size in self._on_host(instruction)):
            return self._run(instruction, sources, ())
        return _Value(sources, False, private, is_shifted)

    def _value(self, instruction: Instruction) -> _Value:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "parameter":
            return _Value(tuple(self._buffers(instruction)), True, 0)
        if opcode == "get-tuple-element":
            whole, offsets = self._stored(operands[0]), _offsets(operands[0].shape)
            index = int(instruction.attribute("index") or 0)
            part = whole[offsets[index] : offsets[index + 1]]
            return _Value(part, True, 0)
        if opcode == "tuple":
            return _NOTHING  # it is put together when something reads it
        if opcode == "custom-call" and len(operands) == 1 and target_of(instruction).startswith(MARKERS):
            return _Value(self._stored(operands[0]), True, 0)
        if opcode in _CALLS:
            return self._call(instruction)
        if opcode in _READS_FUSED:
            return self._run(instruction, self._sources(operands), ())
        if opcode in UPDATES:
            base = self._values[operands[0]].sources
            return self._run(instruction, self._sources(operands), base)
        reads = tuple(dict.fromkeys(buffer for each in operands for buffer in self._stored(each)))
        if opcode == "opt-barrier":  # it makes nothing, and what reads one of its results waits for all
            return self._run(instruction, reads, reads, is_lazy=True)
        in_place = opcode in ("all-reduce", "sort") or "output_to_operand_aliasing" in instruction.text
        return self._run(instruction, reads, reads if in_place else (), is_lazy=opcode in OPCODES)

    def _call(self, call: Instruction) -> _Value:
        operands = [self._stored(each) for each in call.operands]
        value = self._run(call, tuple(dict.fromkeys(itertools.chain(*operands))), ())
        op = self._ops[-1]
        op.operands = operands
        if call.opcode != "while":
            return value
        slots = list(zip(carried_slots(call, self._module), op.makes, operands[0], strict=True))
        op.makes = [made for changes, made, _ in slots if changes]
        for changes, made, given in slots:
            if changes and not made.size and given.maker:  # what a loop fills on the host starts out there
                given.size = 0
        return _Value(tuple(made if changes else given for changes, made, given in slots), True, 0)

    def _sources(self, operands: Sequence[Instruction]) -> tuple[Buffer, ...]:
        values = self._values
        return tuple(dict.fromkeys([buffer for each in operands for buffer in values[each].sources]))

    def _stored(self, instruction: Instruction) -> tuple[Buffer, ...]:
        value = self._values[instruction]
        if instruction.opcode == "tuple":
            return tuple(buffer for each in instruction.operands for buffer in self._stored(each))
        if not value.is_stored:
            value = self._run(instruction, value.sources, () if value.is_shifted else value.sources, is_lazy=True)
            if value.sources and self._ops[-1].reads:  # a constant is made anew for each reader
                self._values[instruction] = value
        return value.sources

    def _buffers(self, instruction: Instruction) -> list[Buffer]:
        buffers = [Buffer(array, array.bytes, instruction, slot) for slot, array in enumerate(instruction.arrays)]
        if leaving := list(self._on_host(instruction)):
            is_made = (
                carried_slots(instruction, self._module) if instruction.opcode == "while" else [True] * len(buffers)
            )
            for buffer in itertools.compress(buffers, is_made):
                if buffer.size in leaving:
                    leaving.remove(buffer.size)
                    buffer.size = 0
        return buffers

    def _run(
        self, instruction: Instruction, reads: tuple[Buffer, ...], reusable: Sequence[Buffer], *, is_lazy: bool = False
    ) -> _Value:
        op = Op(instruction, reads, self._buffers(instruction), reusable, is_lazy or instruction.tag is None)
        for buffer in reads:
            buffer.readers.append(op)
        for buffer in op.makes:
            buffer.maker = op
        self._ops.append(op)
        return _Value(tuple(op.makes), True, op.makes[0].size if len(op.makes) == 1 else 0)
