"""The summary of a report as lines and tables, for the text and Markdown formats to lay out."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from shardflow.model import words
from shardflow.model.facts import Facts, ancestors
from shardflow.model.sizes import format_bytes
from shardflow.model.traffic import totals, traffic
from shardflow.model.values import Collective

_TOTALS_SHOWN = 8
_COSTLIEST_SHOWN = 8
_GAPS_SHOWN = _FINDINGS_SHOWN = 3


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numeric: tuple[str, ...] = ()
    hidden: int = 0


@dataclass(frozen=True)
class Summary:
    title: str
    lines: list[str]
    warnings: list[str]
    tables: list[Table]


def summarize(facts: Facts, *, equations: bool = False) -> Summary:
    """With `equations`, nothing is left out and every equation is listed."""
    tables = [_totals(facts, full=equations), _costliest(facts, full=equations)] if facts.collectives else []
    if findings := [each for each in facts.findings if each.severity != "info" or equations]:
        rows: list[tuple[str, ...]] = [
            (f"{each.severity}[{each.rule}]", str(each.source), each.message) for each in findings
        ]
        shown = rows if equations else rows[:_FINDINGS_SHOWN]
        tables.append(Table("Findings", ("rule", "line", "message"), shown, hidden=len(rows) - len(shown)))
    if equations:
        tables += [_ports(facts), _equations(facts)]
    made_by = f"JAX {facts.jax}" if facts.basis == "trace" else f"from {facts.basis} HLO"
    title = ", ".join(filter(None, (f"{facts.name} on {words.mesh_text(facts)}", facts.hardware, made_by)))
    return Summary(title, _headlines(facts), _warnings(facts), tables)


def _headlines(facts: Facts) -> list[str]:
    free = sum(not reshard.collectives for reshard in facts.reshards)
    counts = [
        words.counted(len(facts.equations), "equation"),
        words.counted(len(facts.collectives), "collective"),
        words.counted(len(facts.reshards), "reshard") + (f" ({free:,} free)" if free else ""),
    ]
    open_ended = any(collective.count is None for collective in facts.collectives)
    sent = words.traffic_text(sum(map(traffic, facts.collectives)), open_ended=open_ended)
    held = [
        f"{'unknown' if size is None else format_bytes(size)} of {what}"
        for size, what in ((facts.memory.arguments, "arguments"), (facts.memory.outputs, "outputs"))
    ]
    return [
        ", ".join(counts if facts.basis == "trace" else counts[1:2]),
        f"Each device sends {sent} in one call, and holds {' and '.join(held)}.",
    ]


def _warnings(facts: Facts) -> list[str]:
    gaps = list(dict.fromkeys(f"Incomplete at {gap.source}: {gap.reason}" for gap in facts.incomplete))
    if len(gaps) > _GAPS_SHOWN:
        gaps[_GAPS_SHOWN:] = [f"Incomplete at {words.counted(len(gaps) - _GAPS_SHOWN, 'more place')}."]
    if unknown := sum(value.spec is None for value in facts.values.values()):
        gaps.append(f"The sharding of {words.counted(unknown, 'value')} is unknown.")
    if facts.platform_reads:
        gaps.append(f"{facts.platform_reads[0]} asks for the platform, and was told `cpu`. Name the real hardware.")
    if facts.without_rule and any(any(each.names) for each in facts.annotations):
        gaps.append(
            f"Names stop at {', '.join(facts.without_rule)}, for want of a rule. See `shardflow.register_rule`."
        )
    return gaps


def _totals(facts: Facts, *, full: bool) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            total.kind,
            words.axes_text(total.axes),
            f"{total.instructions:,}",
            f"{'≥ ' if total.open_ended else ''}{total.runs:,}",
            words.traffic_text(total.traffic, open_ended=total.open_ended),
        )
        for total in totals(facts.collectives)
    ]
    shown = rows if full else rows[:_TOTALS_SHOWN]
    columns = ("kind", "axes", "collectives", "runs", "traffic")
    return Table("Totals", columns, shown, columns[2:], len(rows) - len(shown))


def _costliest(facts: Facts, *, full: bool) -> Table:
    """Collectives that differ only in their layer or pass are one row."""
    sent: Counter[tuple[str, ...]] = Counter()
    runs: dict[tuple[str, ...], int | None] = {}
    for each in facts.collectives:
        key = (each.kind, words.axes_text(each.axes), format_bytes(each.bytes), _need(facts, each), str(each.source))
        sent[key] += traffic(each)
        so_far = runs.get(key, 0)
        runs[key] = None if so_far is None or each.count is None else so_far + each.count
    rows: list[tuple[str, ...]] = [
        (*key[:3], words.runs_text(runs[key]), words.traffic_text(size, open_ended=runs[key] is None), *key[3:])
        for key, size in sent.most_common(None if full else _COSTLIEST_SHOWN)
    ]
    columns = ("kind", "axes", "size", "runs", "traffic", "for", "line")
    return Table("Costliest", columns, rows, columns[2:5], len(sent) - len(rows))


def _need(facts: Facts, collective: Collective) -> str:
    if collective.equation is None:
        return "output"
    equation, value = facts.equations[collective.equation], facts.values.get(collective.value)  # type: ignore[arg-type]
    named = f" {words.names_text(value)}" if value and any(value.names) else ""
    return equation.primitive + words.phase_text(equation) + named


def _ports(facts: Facts) -> Table:
    rows: list[tuple[str, ...]] = [
        (side, f"%{port.id}", port.path, words.value_text(port), port.origin, words.ruled_text(port))
        for side, ports in (("in", facts.inputs), ("out", facts.outputs))
        for port in ports
    ]
    return Table("Inputs and outputs", ("", "value", "path", "sharding", "origin", "axis rules"), rows)


def _equations(facts: Facts) -> Table:
    notes: dict[int | None, list[str]] = {}
    for reshard in facts.reshards:
        free = "" if reshard.collectives else " (free)"
        notes.setdefault(reshard.equation, []).append(f"%{reshard.value}: {words.reshard_text(reshard)}{free}")
    for collective in facts.collectives:
        notes.setdefault(collective.equation, []).append(words.collective_text(collective))

    rows: list[tuple[str, ...]] = []
    for equation in facts.equations:
        indent = "· " * sum(1 for _ in ancestors(facts, equation))
        operands = " ".join(f"%{source}" for source in equation.inputs[:4]) + (" …" if equation.inputs[4:] else "")
        head = (str(equation.id), f"{indent}{words.equation_text(equation)} {operands}")
        results: list[tuple[str, str]] = [
            (f"%{value.id} {words.value_text(value)}", "; ".join(filter(None, (value.origin, words.ruled_text(value)))))
            for value in equation.outputs
        ]
        first, *rest = results or [("", "")]
        rule = equation.rule or ("none" if equation.primitive in facts.without_rule else "its body's")
        rows.append((*head, *first, equation.phase, str(equation.source), rule))
        rows += [("", "", *result, "", "", "") for result in rest]
        rows += [("", "", f"! {note}", "", "", "", "") for note in notes.get(equation.id, ())]
    return Table("Equations", ("id", "equation", "result", "origin", "phase", "line", "rule"), rows, ("id",))
