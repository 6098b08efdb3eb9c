"""`shardflow render`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from shardflow.cli import options, terminal
from shardflow.cli.project import Project
from shardflow.cli.targets import split_target
from shardflow.render.picture import check_destination


def command(
    target: options.Target,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="An .svg, .png or .dot file. By default, an SVG here."),
    ] = None,
    mesh: options.MeshText = None,
    devices: options.Devices = None,
    hardware: options.HardwareName = None,
    config: options.ConfigFile = None,
) -> None:
    """Draw the dataflow of TARGET, with its shardings and collectives."""
    output = output or _named_after(target)
    check_destination(output)
    reports = Project.find(config).reports(target, options.Overrides(mesh, devices, hardware))
    for report, path in zip(reports, options.destinations(output, len(reports)), strict=True):
        with terminal.working("Drawing"):
            report.render(path)
        terminal.write(f"{path}\n")


def _named_after(target: str) -> Path:
    """`examples/fsdp.py:step` is drawn as `fsdp-step.svg`."""
    place, name = split_target(target)
    stem = Path(place).stem if name is None or place.lower().endswith(".py") else place.rpartition(".")[2]
    return Path(re.sub(r"[^\w.-]+", "_", "-".join(filter(None, (stem, name)))) + ".svg")
