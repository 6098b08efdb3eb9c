"""`shardflow render`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from shardflow.cli import options, terminal
from shardflow.cli.project import Project
from shardflow.cli.targets import file_stem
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
    output = output or Path(f"{file_stem(target)}.svg")
    check_destination(output)
    reports = Project.find(config).reports(target, options.Overrides(mesh, devices, hardware))
    for report, path in zip(reports, options.destinations(output, len(reports)), strict=True):
        with terminal.working("Drawing"):
            report.render(path)
        terminal.write(f"{path}\n")
