"""The most that one device holds at once, by playing a partitioned module through.

Ops run in the order of the Python program, but for two liberties that the compiler takes too: a gather waits until its
result is needed, and an op that frees at least as much as it makes runs as soon as it can.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardflow.hlo.buffers import UPDATES, Buffer, OnHost, Op, Plan, carried_slots, plan_of
from shardflow.hlo.module import Computation, Instruction, Module


class Peak(NamedTuple):
    size: int
    buffers: list[Buffer]
    at: Instruction | None


class Liveness:
    def __init__(self, module: Module, on_host: OnHost) -> None:
        self.module, self._on_host = module, on_host
        self._plans: dict[Computation, Plan] = {}

    def plan(self, computation: Computation) -> Plan:
        if computation not in self._plans:
            self._plans[computation] = plan_of(computation, self.module, self._on_host)
        return self._plans[computation]

    def peak(self, computation: Computation, owned: dict[int, Buffer]) -> Peak:
        """Of its parameters' arrays, only those in `owned` count. Each stands for a buffer that it may free."""
        return _Run(self, self.plan(computation), owned).play()


class _Run:
    def __init__(self, liveness: Liveness, plan: Plan, owned: dict[int, Buffer]) -> None:
        self._liveness, self._plan, self._kept = liveness, plan, set(plan.results)
        self._stands_for = {plan.parameters[index]: buffer for index, buffer in owned.items()}
        self._waiting = {op: sum([each.maker is not None for each in op.reads]) for op in plan.ops}
        self._unread: dict[Buffer, int] = {}
        self._sizes: dict[Buffer, int] = {}
        """Of what is alive."""
        self._history: list[tuple[Buffer, bool]] = []
        self._level = 0
        for parameter, buffer in self._stands_for.items():
            self._add(parameter, buffer.size)
        self._highest = Peak(self._level, [], None), len(self._history)

    def play(self) -> Peak:
        ops = self._plan.ops
        for op in [*sorted((op for op in ops if not op.is_lazy), key=lambda op: op.instruction.tag or 0), *ops]:
            if op in self._waiting:
                self._demand(op)
        (size, inner, at), moment = self._highest
        alive = [buffer for buffer, is_alive in dict(self._history[:moment]).items() if is_alive]
        return Peak(size, [*(self._stands_for.get(each, each) for each in alive), *inner], at)

    def _demand(self, wanted: Op) -> None:
        waiting, stack = self._waiting, [wanted]
        while stack:
            op = stack[-1]
            if waiting.get(op):
                stack += [each.maker for each in reversed(op.reads) if each.maker in waiting]  # type: ignore[misc]
                continue
            pending = [stack.pop()]
            while pending:
                if (op := pending.pop()) in waiting:
                    pending += filter(self._frees_enough, self._run(op))

    def _frees_enough(self, op: Op) -> bool:
        freed = sum([self._sizes[each] for each in self._dying(op)])
        return freed >= sum([each.size for each in op.makes]) and not op.operands

    def _dying(self, op: Op) -> list[Buffer]:
        return [each for each in op.reads if self._unread.get(each) == 1 and each not in self._kept]

    def _run(self, op: Op) -> list[Op]:
        """Returns the ops that may now be worth running at once."""
        waiting, unread, dying = self._waiting, self._unread, self._dying(op)
        del waiting[op]
        if op.operands:
            self._call(op, dying)
        if op.instruction.opcode in UPDATES and len(op.makes) == len(op.reusable) == 1:
            base = op.reusable[0]
            if base.array.bytes == op.makes[0].size and not self._sizes.get(base, base.size):  # it is on the host
                op.makes[0].size = 0
        room = [each for each in dying if each in op.reusable]
        for made in op.makes:
            if reused := next((each for each in room if self._sizes[each] >= made.size), None):
                room.remove(reused)
                self._free(reused)
            self._add(made, made.size)
        if not op.operands:
            self._note(Peak(0, [], op.instruction))
        candidates = []
        for buffer in op.reads:
            if buffer in unread:
                unread[buffer] -= 1
                if unread[buffer] == 1:
                    candidates += buffer.readers
        for buffer in (*dying, *(each for each in op.makes if not each.readers and each not in self._kept)):
            self._free(buffer)
        for made in op.makes:
            for reader in made.readers:
                waiting[reader] -= 1
            candidates += made.readers
        return [each for each in candidates if waiting.get(each) == 0]

    def _call(self, op: Op, dying: list[Buffer]) -> None:
        """The body takes over the operands that are not needed afterwards."""
        liveness, call = self._liveness, op.instruction
        if call.opcode == "while":
            changes = carried_slots(call, liveness.module)
            fixed = {buffer for buffer, changed in zip(op.operands[0], changes, strict=True) if not changed}
            given = [each for each in dying if each not in fixed]
            peaks = [liveness.peak(liveness.module.callee(call, "body"), {each.slot: each for each in op.makes})]
        else:
            given = dying
            passed = [[each for arrays in op.operands for each in arrays]] if call.opcode == "call" else op.operands[1:]
            bodies = zip(liveness.module.callees(call), passed, strict=True)
            peaks = [liveness.peak(body, self._owned(arrays, dying)) for body, arrays in bodies]
        for buffer in given:
            self._free(buffer)
        highest = max(peaks, key=lambda peak: peak.size)
        self._note(highest._replace(at=highest.at or call))

    def _owned(self, arrays: Sequence[Buffer], dying: Collection[Buffer]) -> dict[int, Buffer]:
        return {arrays.index(each): self._stands_for.get(each, each) for each in dying if each in arrays}

    def _note(self, inner: Peak) -> None:
        if self._level + inner.size > self._highest[0].size:
            self._highest = inner._replace(size=self._level + inner.size), len(self._history)

    def _add(self, buffer: Buffer, size: int) -> None:
        self._sizes[buffer], self._unread[buffer] = size, len(buffer.readers)
        self._level += size
        self._history.append((buffer, True))

    def _free(self, buffer: Buffer) -> None:
        if buffer in self._sizes:
            self._level -= self._sizes.pop(buffer)
            del self._unread[buffer]
            self._history.append((buffer, False))
