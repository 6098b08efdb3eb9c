"""The configuration that the command line works under, and the targets that it names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardflow.cli.targets import Request, load_target
from shardflow.config import Config, as_config, nearest_config
from shardflow.errors import ShardflowError
from shardflow.files import read_text
from shardflow.judgement import judged
from shardflow.lint.catalog import check_selectors
from shardflow.model.mesh import parse_mesh
from shardflow.model.values import Source
from shardflow.report import Report
from shardflow.sources import display_path


@dataclass(frozen=True)
class Project:
    config: Config
    file: Path | None

    @classmethod
    def find(cls, given: Path | None) -> Project:
        project = cls(as_config(given), given.absolute()) if given else cls(*nearest_config(Path.cwd()))
        try:
            check_selectors(project.config)
        except ShardflowError as error:
            raise ShardflowError(f"{project.file}: {error}") from None
        return project

    def request(self, target: str, mesh: str | None, devices: int | None) -> Request:
        """The command line wins over the configuration."""
        given = None if mesh is None else parse_mesh(mesh)
        entry = next((each for each in self.config.targets if each.target == target), None)
        own = entry and (entry.mesh or next(iter(entry.meshes), None))
        default = own or self.config.mesh or next(iter(self.config.meshes), None)
        return Request(
            target, given, devices if devices is not None else (entry and entry.devices) or self.config.devices, default
        )

    def requests(self, targets: Sequence[str], mesh: str | None, devices: int | None) -> list[Request]:
        """Each target on each of its meshes. With no targets, those of the configuration."""
        config = self.config
        if not targets and not config.targets:
            raise ShardflowError(
                "There is nothing to check. Give a TARGET, or list `targets` under [tool.shardflow] in pyproject.toml."
            )
        entries = {each.target: each for each in config.targets}
        pairs = [(name, entries.get(name)) for name in targets] or [(each.target, each) for each in config.targets]
        found = []
        for name, entry in pairs:
            count = devices if devices is not None else (entry and entry.devices) or config.devices
            folder = self.file.parent if self.file and not targets else None
            own = [*filter(None, [entry.mesh]), *entry.meshes] if entry else []
            defaults = [*filter(None, [config.mesh]), *config.meshes] if Request(name).is_python else []
            meshes = [parse_mesh(mesh)] if mesh is not None else own or defaults
            found += [Request(name, each, count, folder=folder) for each in meshes] or [
                Request(name, None, count, folder=folder)
            ]
        return found

    def reports(self, target: str, mesh: str | None, devices: int | None) -> list[Report]:
        """A saved report stays as it was judged, unless there is a configuration to judge it by."""
        request = self.request(target, mesh, devices)
        return [
            judged(report, own or self.config)[0] if request.is_python or self.file else report
            for report, own in load_target(request)
        ]

    def suppressions_at(self) -> Source | None:
        if self.file is None:
            return None
        lines = read_text(self.file).splitlines()
        return Source(
            display_path(str(self.file)), next((n for n, text in enumerate(lines, 1) if "suppress" in text), 1)
        )


def in_repository(file: str) -> str:
    """A report's path, which starts at its project, from the top of the git repository that holds the project."""
    folders = (Path.cwd(), *Path.cwd().parents)
    top = next((folder for folder in folders if (folder / ".git").exists()), None)
    starts = [*[folder for folder in folders if (folder / "pyproject.toml").is_file()][:1], Path.cwd()]
    with contextlib.suppress(OSError, ValueError):
        if top and (path := next((start / file for start in starts if (start / file).is_file()), None)):
            return Path(os.path.abspath(path)).relative_to(top).as_posix()
    return file
