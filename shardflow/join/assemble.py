"""From an outline and the partitioner's two modules to the facts of a report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardflow.compiler.process import Dumps
from shardflow.hlo.collectives import OPCODES, transfers
from shardflow.hlo.module import parse_module
from shardflow.join.attribution import Attribution
from shardflow.join.collectives import collective_of, run_counts
from shardflow.join.evidence import Boundary, Evidence, read_evidence
from shardflow.join.gaps import unknowable_calls
from shardflow.join.reshards import find_reshards
from shardflow.join.specs import Specs, resolve_specs
from shardflow.join.values import ValueMaker
from shardflow.model.mesh import Mesh, replicated
from shardflow.model.sizes import local_bytes
from shardflow.model.values import Collective, Equation, Gap, Memory, Port, Reshard
from shardflow.naming import name_dimensions
from shardflow.outline import Outline, Step


@dataclass
class _Joined:
    specs: Specs
    evidence: Evidence
    collectives: list[Collective] = field(default_factory=list)
    reshards: list[Reshard] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


def join(outline: Outline, mesh: Mesh, boundary: Boundary, dumps: Dumps | None) -> dict[str, Any]:
    """The fields of `Facts` that come from the program. A mesh of one device has nothing partitioned."""
    naming = name_dimensions(outline)
    if dumps is None:
        evidence = Evidence(leaving={i: replicated(len(end.var.shape)) for i, end in enumerate(outline.outputs)})
        joined = _Joined(resolve_specs(outline, evidence, mesh), evidence)
    else:
        joined = _join(outline, mesh, boundary, dumps)
    values = ValueMaker(outline, joined.specs, naming)
    inputs = tuple(map(values.input, outline.inputs))
    outputs = tuple(values.output(end, joined.evidence.leaving[i]) for i, end in enumerate(outline.outputs))
    unruled = (step.primitive for step in outline.steps if step.rule is None and not step.passes_values)
    return {
        "name": outline.name,
        "source": outline.definition.source,
        "mesh": dict(mesh),
        "inputs": inputs,
        "outputs": outputs,
        "constants": tuple(map(values, outline.constants)),
        "equations": tuple(_equation(step, outline, values) for step in outline.steps),
        "collectives": tuple(joined.collectives),
        "reshards": tuple(joined.reshards),
        "annotations": tuple(outline.annotations),
        "axis_rules": tuple(dict.fromkeys((*outline.given_rules, *outline.framework_rules))),
        "conflicts": naming.conflicts,
        "without_rule": tuple(sorted(set(unruled))),
        "incomplete": tuple(joined.gaps),
        "memory": Memory(_bytes_on_device(inputs), _bytes_on_device(outputs)),
        "stacks": tuple(outline.stacks),
        "platform_reads": outline.platform_reads,
        "code": outline.code,
        "ignores": outline.ignores,
    }


def _join(outline: Outline, mesh: Mesh, boundary: Boundary, dumps: Dumps) -> _Joined:
    before = parse_module(dumps.before())
    evidence = read_evidence(outline, before, boundary, mesh)
    calls = unknowable_calls(before, mesh)
    del before
    specs = resolve_specs(outline, evidence, mesh)

    after = parse_module(dumps.after())
    attribution = Attribution(outline, after, boundary, specs, evidence)
    placed = [attribution.place(transfer) for transfer in transfers(after, mesh)]
    placed.sort(key=lambda each: len(outline.steps) if each.step is None else each.step.id)
    reshards, moved = find_reshards(attribution, placed)
    counts = run_counts(after, outline)
    collectives = [collective_of(each, moved.get(i), counts, outline, specs) for i, each in enumerate(placed)]

    gaps = [Gap(reason, tag, outline.source_of(None if tag is None else outline.steps[tag])) for tag, reason in calls]
    gaps += [Gap.unknown(each) for each in collectives if each.opcode not in OPCODES]
    return _Joined(specs, evidence, collectives, reshards, gaps)


def _equation(step: Step, outline: Outline, values: ValueMaker) -> Equation:
    return Equation(
        id=step.id,
        parent=step.parent,
        primitive=step.primitive,
        phase=step.phase,
        source=outline.source_of(step),
        inputs=tuple(var.id for var in step.inputs),
        outputs=tuple(map(values, step.outputs)),
        stack=step.stack,
        scope=step.scope,
        label=step.label,
        rule=str(step.rule) if step.rule else None,
        length=step.length,
        arguments=tuple(map(values, step.arguments)),
        links=tuple(step.links),
    )


def _bytes_on_device(ports: Sequence[Port]) -> int | None:
    sizes = [local_bytes(port) for port in ports if port.memory_kind == "device"]
    return None if None in sizes else sum(filter(None, sizes))
