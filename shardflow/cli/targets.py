"""From a TARGET on the command line to its reports."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardflow import progress
from shardflow.cli import environment, terminal
from shardflow.cli.modules import attribute_of, check_exists, imported
from shardflow.config import Config
from shardflow.dumps.reading import is_compiler_text, read_folder, read_module
from shardflow.errors import ShardflowError
from shardflow.files import read_text
from shardflow.hardware import Hardware
from shardflow.model.mesh import Mesh, format_mesh
from shardflow.program import Program, replaced
from shardflow.report import Report, from_json
from shardflow.sources import blaming_user_code

_TARGETS = "`file.py:name`, `module:name`, a saved report or an XLA dump"
_FORMS = "`(fn, args)`, `(fn, args, mesh)` or a `shardflow.Program`"


def split_target(target: str) -> tuple[str, str | None]:
    """The file or module, and the name in it. A colon may also be a part of a path, as after a drive letter."""
    target = target.strip()
    place, colon, name = target.rpartition(":")
    if not colon or "/" in name or "\\" in name or _is_file(target):
        return target, None
    return place.rstrip(": "), name.strip() or None


def file_stem(target: str) -> str:
    """`examples/fsdp.py:step` as `fsdp-step`."""
    place, name = split_target(target)
    stem = Path(place).stem if name is None or place.lower().endswith(".py") else place.rpartition(".")[2]
    return re.sub(r"[^\w.-]+", "_", "-".join(filter(None, (stem, name))))


@dataclass(frozen=True)
class Request:
    """A target, and what to analyse it on."""

    target: str
    mesh: dict[str, int] | None = None
    devices: int | None = None
    hardware: Hardware | None = None
    folder: Path | None = None
    """Where the target's path starts, if not in the working directory."""

    @property
    def is_python(self) -> bool:
        place, name = split_target(self.target)
        return name is not None or place.lower().endswith(".py")

    def __str__(self) -> str:
        return self.target + (f" on {format_mesh(self.mesh)}" if self.mesh else "")


class Loaded(NamedTuple):
    report: Report
    config: Config | None = None
    """The program's own."""
    saved: bool = False
    """Whether it has been judged before."""


def load_target(request: Request) -> list[Loaded]:
    with contextlib.chdir(request.folder or "."):
        return _load_python(request) if request.is_python else [_load_file(request.target.strip(), request.mesh)]


def _load_python(request: Request) -> list[Loaded]:
    target, mesh = request.target, request.mesh
    place, name = split_target(target)
    if place.lower().endswith(".py"):
        check_exists(Path(place))
    environment.prepare(request.devices)
    with terminal.stdout_diverted(), terminal.working(f"Loading {target}"), environment.kept():
        from shardflow.analysis import facts_of
        from shardflow.capture.platforms import posing

        with posing(request.hardware), imported(place) as module:
            found = attribute_of(module, place, name)
            with contextlib.closing(_programs(found, target, mesh)) as programs:
                chosen = (replaced(each, mesh=mesh, hardware=request.hardware) for each in programs)
                reports = [Loaded(facts_of(each), each.config) for each in chosen]
    if not reports:
        raise ShardflowError(f"`{target}` yielded nothing. It should yield {_FORMS}.")
    return reports


def _is_file(path: str) -> bool:
    with contextlib.suppress(OSError):
        return Path(path).is_file()
    return False


def _load_file(path: str, mesh: Mesh | None) -> Loaded:
    if os.path.isdir(path):
        with terminal.working(f"Reading {path}"):
            report, which = read_folder(Path(path), mesh)
        terminal.note(which)
        return Loaded(report)
    if not os.path.exists(path) and not path.lower().endswith(".json"):
        raise ShardflowError(f"`{path}` is not a file. A target is {_TARGETS}.")
    text = read_text(path)
    if is_compiler_text(text):
        with terminal.working(f"Reading {path}"):
            return Loaded(read_module(text, Path(path), mesh))
    if not path.lower().endswith(".json") and not text.lstrip().startswith("{"):
        raise ShardflowError(f"{path} is not a report, HLO text or StableHLO text. A target is {_TARGETS}.")
    report = from_json(text, path)
    if mesh is not None and list(mesh.items()) != list(report.mesh.items()):
        raise ShardflowError(
            f"{path} is a saved report for the mesh {format_mesh(report.mesh)}. To see another mesh, give the Python "
            "target that it was made from."
        )
    return Loaded(report, saved=True)


def _programs(found: Any, target: str, mesh: Mesh | None) -> Any:
    """A generator of the target's programs. Whatever contexts it has open stay open until the next is asked for."""
    with blaming_user_code(f"`{target}` failed."), contextlib.ExitStack() as stack:
        result = found(**_arguments(found, target, mesh)) if callable(found) else found
        if isinstance(result, contextlib.AbstractContextManager):
            result = stack.enter_context(result)
        if inspect.isgenerator(result):
            stack.callback(result.close)
        several = isinstance(result, Iterator) or (isinstance(result, list) and not any(map(callable, result[:1])))
        for each in result if several else [result]:
            yield _as_program(each, target)
            progress.stage(f"Loading {target}")


def _arguments(function: Any, target: str, mesh: Mesh | None) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    required = [
        name
        for name, each in parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if others := [name for name in required if name != "mesh"]:
        raise ShardflowError(
            f"`{target}` needs the argument `{others[0]}`. A target takes nothing, or only `mesh`, and returns "
            f"{_FORMS}. Write one that returns this function with its arguments."
        )
    if mesh is None and required:
        raise ShardflowError(f"`{target}` takes a mesh, and none is given. Add one, such as `--mesh data=4,model=2`.")
    if mesh is None or "mesh" not in parameters:
        return {}
    from shardflow.capture.meshes import as_jax_mesh

    return {"mesh": as_jax_mesh(mesh)}


def _as_program(result: Any, target: str) -> Program:
    if isinstance(result, Program):
        return result
    if not isinstance(result, tuple | list) or len(result) not in (2, 3) or not callable(result[0]):
        raise ShardflowError(f"`{target}` gave {_kind(result)}. It should return or yield {_FORMS}.")
    fn, args, *mesh = result
    if not isinstance(args, tuple | list):
        raise ShardflowError(f"`{target}` gave {_kind(args)} as the arguments. Put them in a tuple, such as `(x,)`.")
    return Program(fn, *args, mesh=mesh[0] if mesh else None)


def _kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(each).__name__ for each in value[:5])})"
    return "None" if value is None else f"a {type(value).__name__}"
