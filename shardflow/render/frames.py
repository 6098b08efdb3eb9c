"""The frames that boxes are drawn in: loops and branches, named scopes, and layers that repeat."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from shardflow.model import words
from shardflow.model.facts import Facts
from shardflow.render.diagram import Box, region_around

_DEEPEST_SCOPE = 3
_FEWEST_REPEATS = 3


class Frame(NamedTuple):
    title: str
    backward: bool
    region: int | None = None
    repeats: int = 1


def frames_of(boxes: list[Box], facts: Facts) -> dict[Box, tuple[Frame, ...]]:
    """The frames around each box, outermost first. A scope or a layer gets one only if it holds several boxes."""
    counts = Counter(box.copies for box in boxes if box.copies >= _FEWEST_REPEATS and box.region is None)
    layers = next((copies for copies, many in counts.most_common(1) if many >= _FEWEST_REPEATS), None)
    paths = {box: _path(box, facts, layers) for box in boxes}
    held = Counter(path[: depth + 1] for path in paths.values() for depth in range(len(path)))
    return {
        box: tuple(frame for depth, frame in enumerate(path) if frame.region is not None or held[path[: depth + 1]] > 1)
        for box, path in paths.items()
    }


def _path(box: Box, facts: Facts, layers: int | None) -> tuple[Frame, ...]:
    if box.equation is None and box.region is None:
        return ()
    chain, region = [], box.region
    while region is not None:
        chain.append(facts.equations[region])
        region = region_around(facts, chain[-1])
    chain.reverse()
    steps = [*chain, box.equation] if box.equation else chain
    backward, frames, entered = steps[0].phase != "forward", list[Frame](), 0
    suffix = " (backward)" if backward else ""
    # The first or the last layer is often a little unlike the rest.
    if layers and box.copies >= layers - 1:
        frames.append(Frame(f"repeated ×{layers:,}{suffix}", backward, repeats=layers))
    for depth, equation in enumerate(steps):
        # `jnp.einsum` opens a scope that is named after its subscripts.
        scopes = [name for name in equation.scope.split("/") if name and "->" not in name][:_DEEPEST_SCOPE]
        if scopes[entered:] and box.copies > 1 and any(_scope(each) != _scope(box) for each in box.peers):
            scopes = [re.sub(r"\d+", "*", name) for name in scopes]
        frames += [Frame(name, equation.phase != "forward") for name in scopes[entered:]]
        entered = max(entered, len(scopes))
        if depth < len(chain):
            title = words.equation_text(equation) + words.phase_text(equation)
            frames.append(Frame(title, equation.phase != "forward", equation.id))
    return tuple(frames)


def _scope(box: Box) -> str:
    return box.equation.scope if box.equation else ""
