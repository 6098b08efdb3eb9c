"""Laying a report out with Graphviz, and writing the picture."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from shardflow.errors import ShardflowError
from shardflow.files import StrPath, check_writable, write_atomically
from shardflow.model.facts import Facts

_SUFFIXES = (".svg", ".png", ".dot")
_TIMEOUT = 120
_LAYOUT = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
graph.graph_attr["size"] = "200,200" if sys.argv[1] == "png" else ""  # inches; Cairo refuses a larger bitmap
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


def check_destination(path: StrPath) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ShardflowError(f"Cannot tell what to draw from the name {path}. End it with .svg, .png or .dot.")
    check_writable(path)


def write_picture(facts: Facts, path: StrPath) -> None:
    from shardflow.render.dot import to_dot  # pydot is slow to import

    check_destination(path)
    source, form = to_dot(facts), Path(path).suffix.lower().lstrip(".")
    write_atomically(path, source if form == "dot" else laid_out(source, form))


def laid_out(source: str, form: str) -> bytes:
    """Graphviz runs in a process of its own: it is not thread-safe, cannot be interrupted and writes to stderr."""
    instead = "Write a .dot file instead, and give that to Graphviz yourself."
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _LAYOUT, form],
            input=source.encode(),
            capture_output=True,
            timeout=_TIMEOUT,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(path for path in sys.path if path not in ("", os.getcwd()))},
        )
    except subprocess.TimeoutExpired:
        raise ShardflowError(f"Graphviz had not laid the picture out after {_TIMEOUT} s. {instead}") from None
    if done.returncode or not done.stdout:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ShardflowError(f"Graphviz could not draw the picture: {last or 'it crashed'}. {instead}")
    return done.stdout
