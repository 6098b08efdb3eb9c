"""A report as Graphviz source."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any

import pydot

from shardflow.model import words
from shardflow.model.facts import Facts
from shardflow.model.values import Value
from shardflow.render.diagram import Box, region_around, whole_diagram
from shardflow.render.folding import folded
from shardflow.render.summary import summarize

_FONT = "Helvetica,Arial,sans-serif"
_INK, _MUTED, _LINE, _ALERT = "#1f2328", "#59636e", "#8c959f", "#b33c00"
_FILLS = {"input": "#ddebf7", "output": "#ddebf7", "constant": "#eeeeee", "crossing": "#f6f8fa", "reshard": "#fff8dc"}
_COMMUNICATING = "#ffe2cc"
_ROWS_SHOWN = 4
_LONGEST_LINE = 60
_ARROWS: dict[str, dict[str, Any]] = {
    "direct": {},
    "folded": {"style": "dashed"},
    "back": {"style": "dotted", "constraint": "false", "tooltip": "to the next trip"},
}


def to_dot(facts: Facts) -> str:
    diagram = folded(whole_diagram(facts), facts)
    summary = summarize(facts)
    caption = [_row(summary.title, bold=True, size=16, whole=True)]
    caption += [_row(line, size=12, whole=True) for line in summary.lines]
    caption += [_row(line, colour=_ALERT, whole=True) for line in summary.warnings]
    caption += [_row(diagram.note, colour=_MUTED, whole=True)] if diagram.note else []
    graph = pydot.Dot("shardflow", graph_type="digraph", label=_table(caption), labelloc="t", labeljust="l")
    graph.set_graph_defaults(fontname=_FONT, nodesep=0.25, ranksep=0.3, pad=0.2, newrank="true", tooltip='" "')
    graph.set_node_defaults(fontname=_FONT, fontsize=11, shape="box", margin='"0.08,0.03"', color=_LINE)
    graph.set_edge_defaults(color=_LINE, arrowsize=0.7)

    frames: dict[int | None, Any] = {None: graph}

    def frame(region: int | None) -> Any:
        if region not in frames:
            assert region is not None
            equation = facts.equations[region]
            title = _row(f"{words.equation_text(equation)}{words.phase_text(equation)}", bold=True, size=13)
            label = _table([title, _row(str(equation.source), colour=_MUTED, size=9)])
            frames[region] = pydot.Cluster(str(region), label=label, style="rounded", color=_MUTED)
            frame(region_around(facts, equation)).add_subgraph(frames[region])
        return frames[region]

    names = {box: f"n{index}" for index, box in enumerate(diagram.boxes)}
    for box, name in names.items():
        frame(box.region).add_node(_node(box, name, facts))
    for arrow in diagram.arrows:
        graph.add_edge(pydot.Edge(names[arrow.source], names[arrow.target], **_ARROWS[arrow.kind]))
    return graph.to_string()


def _node(box: Box, name: str, facts: Facts) -> pydot.Node:
    phase = words.phase_text(box.equation) if box.equation else ""
    copies = f"  ({box.copies:,} alike)" if box.copies > 1 else ""
    rows = [_row(_shortened(box.title) + phase + copies, bold=box.kind != "crossing", whole=True)]
    moves = [words.reshard_text(each) + ("" if each.collectives else ", free") for each in box.reshards]
    if box.kind == "reshard":
        rows += [_row(words.type_text(box.values[0])), _row(moves[0], whole=True)]
    else:
        rows += _some(map(_value_row, box.values)) + _some(_row(f"reshard {move}", whole=True) for move in moves)
    rows += _some(_row(text, bold=True, colour=_ALERT, whole=True) for text in words.collectives_text(box.collectives))
    if box.equation and box.kind != "crossing":
        rows.append(_row(str(box.equation.source), colour=_MUTED, size=9))

    stack = facts.stacks[box.equation.stack][:8] if box.equation else ()
    return pydot.Node(
        name,
        label=_table(rows),
        style='"filled,rounded"' if box.kind in ("input", "output", "reshard") else "filled",
        fillcolor=_COMMUNICATING if box.collectives else _FILLS.get(box.kind, "white"),
        tooltip=_tooltip([box.title, *(f"{frame.source} in {frame.function}" for frame in stack)]),
        color=_ALERT if box.collectives else _LINE,
        penwidth=2 if box.collectives else 1,
    )


def _value_row(value: Value) -> str:
    return _row(words.value_text(value), colour=_INK if value.spec is not None else _ALERT, whole=True)


def _some(rows: Iterable[str]) -> list[str]:
    rows = list(rows)
    if len(rows) <= _ROWS_SHOWN + 1:
        return rows
    return [*rows[:_ROWS_SHOWN], _row(f"and {len(rows) - _ROWS_SHOWN:,} more", colour=_MUTED)]


def _shortened(text: str) -> str:
    """The end of a path says the most."""
    return text if len(text) <= _LONGEST_LINE else f"…{text[1 - _LONGEST_LINE :]}"


def _row(text: str, *, bold: bool = False, colour: str = _INK, size: int = 11, whole: bool = False) -> str:
    # Graphviz reads `\N` and the like even in HTML labels, and its parser is upset by `]` and by an empty cell.
    shown = words.printable(text if whole else _shortened(text)) or " "
    shown = html.escape(shown).replace("\\", "\\\\").replace("]", "&#93;")
    shown = f"<b>{shown}</b>" if bold else shown
    return f'<tr><td align="left"><font color="{colour}" point-size="{size}">{shown}</font></td></tr>'


def _table(rows: list[str]) -> str:
    return f'<<table border="0" cellspacing="0" cellpadding="1">{"".join(rows)}</table>>'


def _tooltip(lines: list[str]) -> str:
    # A tooltip is unescaped twice.
    escaped = (html.escape(words.printable(line)).replace("\\", "\\" * 4) for line in lines)
    return '"' + "&#10;".join(escaped) + '"'
