"""The settings of `[tool.shardflow]`. `docs/configuration.md` describes each."""

from __future__ import annotations

import dataclasses
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardflow.errors import ShardflowError, did_you_mean
from shardflow.files import StrPath, read_text
from shardflow.hardware import Hardware, as_hardware
from shardflow.model.mesh import checked_mesh, parse_mesh
from shardflow.model.sizes import parse_bytes
from shardflow.model.values import COLLECTIVE_KINDS, SEVERITIES

Reader = Callable[[Any], Any]


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ShardflowError(f"It should be a string, and is {value!r}.")
    return value.strip()


def _count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ShardflowError(f"It should be a whole number of at least 1, and is {value!r}.")
    return value


def _one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        if (choice := _text(value).lower().replace("_", "-")) not in choices:
            raise ShardflowError(
                f"It should be one of {', '.join(choices)}, and is {value!r}.{did_you_mean(choice, choices)}"
            )
        return choice

    return read


def _list_of(item: Reader) -> Reader:
    return lambda value: tuple(map(item, value if isinstance(value, list | tuple) else [value]))


def _mesh(value: Any) -> dict[str, int]:
    return checked_mesh(value) if isinstance(value, Mapping) else parse_mesh(_text(value))


def _by_path(value: Any) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, Mapping):
        raise ShardflowError('It should be a table such as { "legacy/*.py" = ["SF2"] }.')
    return {_text(pattern): _list_of(_text)(codes) for pattern, codes in value.items()}


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ShardflowError(f"It should be true or false, and is {value!r}.")
    return value


@dataclass(frozen=True)
class Tolerance:
    share: float = 0
    bytes: int = 0

    def allows(self, old: int, new: int) -> bool:
        return abs(new - old) <= max(self.bytes, self.share * old)


def _tolerance(value: Any) -> Tolerance:
    """A percentage, a size, or a list with one of each."""
    if isinstance(value, Tolerance):
        return value
    share = size = 0.0
    for each in value if isinstance(value, list | tuple) else [value]:
        if match := re.fullmatch(r"\s*(\d+\.?\d*)\s*%\s*", str(each)):
            share = float(match[1]) / 100
        elif isinstance(each, float) and each < 1:
            raise ShardflowError(f'{each} is less than a byte. For a share, write "{each * 100:g}%".')
        else:
            size = parse_bytes(each)
    return Tolerance(share, int(size))


def _setting(read: Reader, default: Any = None) -> Any:
    return field(default=default, metadata={"read": read})


class _Table:
    """Checks and normalises each field, whether it comes from a file or from Python."""

    def __post_init__(self) -> None:
        for each in dataclasses.fields(self):  # type: ignore[arg-type]
            if (value := getattr(self, each.name)) is not None:
                try:
                    object.__setattr__(self, each.name, each.metadata["read"](value))
                except ShardflowError as error:
                    raise ShardflowError(f"`{each.name.replace('_', '-')}`: {error}") from None

    @classmethod
    def _from(cls, table: Any) -> Any:
        if isinstance(table, cls):
            return table
        if not isinstance(table, Mapping):
            raise ShardflowError(f"It should be a table, and is {table!r}.")
        known = [each.name.replace("_", "-") for each in dataclasses.fields(cls)]  # type: ignore[arg-type]
        given = {re.sub("[_ ]", "-", str(key).strip().lower()): value for key, value in table.items()}
        for key in given.keys() - set(known):
            raise ShardflowError(
                f"There is no key `{key}`.{did_you_mean(key, known) or ' The keys are ' + ', '.join(known) + '.'}"
            )
        return cls(**{key.replace("-", "_"): value for key, value in given.items()})

    def _require(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is None:
                raise ShardflowError(f"Each entry needs a `{name}`.")


def _tables(kind: type[_Table]) -> Reader:
    return _list_of(kind._from)


@dataclass(frozen=True, kw_only=True)
class Target(_Table):
    target: str = _setting(_text)
    mesh: dict[str, int] | None = _setting(_mesh)
    meshes: tuple[dict[str, int], ...] = _setting(_list_of(_mesh), ())
    devices: int | None = _setting(_count)
    hardware: Hardware | None = _setting(as_hardware)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("target")

    @classmethod
    def _from(cls, table: Any) -> Any:
        return super()._from({"target": table} if isinstance(table, str) else table)


@dataclass(frozen=True, kw_only=True)
class Budget(_Table):
    bytes: int = _setting(parse_bytes)
    kind: str | None = _setting(_one_of(*COLLECTIVE_KINDS))
    axis: str | None = _setting(_text)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("bytes")


@dataclass(frozen=True, kw_only=True)
class Suppression(_Table):
    reason: str = _setting(_text)
    rule: tuple[str, ...] = _setting(_list_of(_text), ())
    path: str | None = _setting(_text)
    weight: str | None = _setting(_text)
    max_bytes: int | None = _setting(parse_bytes)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("reason")
        if not (self.rule or self.path or self.weight):
            raise ShardflowError("Each entry needs a `rule`, a `path` or a `weight`.")


@dataclass(frozen=True, kw_only=True)
class Config(_Table):
    """The settings of `[tool.shardflow]`, with `_` for `-`. Tables are given as dicts."""

    targets: tuple[Target, ...] = _setting(_tables(Target), ())
    mesh: dict[str, int] | None = _setting(_mesh)
    meshes: tuple[dict[str, int], ...] = _setting(_list_of(_mesh), ())
    devices: int | None = _setting(_count)
    hardware: Hardware | None = _setting(as_hardware)
    wrappers: tuple[str, ...] = _setting(_list_of(_text), ())
    select: tuple[str, ...] | None = _setting(_list_of(_text))
    extend_select: tuple[str, ...] = _setting(_list_of(_text), ())
    ignore: tuple[str, ...] = _setting(_list_of(_text), ())
    per_file_ignores: dict[str, tuple[str, ...]] | None = _setting(_by_path)
    fail_on: str = _setting(_one_of(*SEVERITIES), "warning")
    min_bytes: int = _setting(parse_bytes, 2**20)
    budgets: tuple[Budget, ...] = _setting(_tables(Budget), ())
    suppress: tuple[Suppression, ...] = _setting(_tables(Suppression), ())
    snapshot_dir: str = _setting(_text, "snapshots")
    tolerance: Tolerance = _setting(_tolerance, 0)
    fail_on_rename: bool = _setting(_flag, False)


def as_config(given: Config | StrPath | None) -> Config:
    if given is None or isinstance(given, Config):
        return given or Config()
    if not isinstance(given, str) and not hasattr(given, "__fspath__"):
        raise ShardflowError(f"`config` is {type(given).__name__}. Give a shardflow.Config or the path of a TOML file.")
    return read_config(given) or Config()


def read_config(path: StrPath) -> Config | None:
    """The `[tool.shardflow]` of a file. One that is not a `pyproject.toml` may also have the keys at its top."""
    try:
        data = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ShardflowError(f"{path} is not valid TOML: {error}.") from None
    tools = data.get("tool") if isinstance(data.get("tool"), dict) else {}
    table = next((value for key, value in (tools or {}).items() if key.lower() == "shardflow"), None)
    if table is None and (tools or Path(path).name == "pyproject.toml"):
        return None
    try:
        return Config._from(data if table is None else table)
    except ShardflowError as error:
        raise ShardflowError(f"{path}: {error}") from None


def nearest_config(start: Path) -> tuple[Config, Path | None]:
    """As in ruff, a `pyproject.toml` with no `[tool.shardflow]` is passed over."""
    for folder in (start, *start.parents):
        if (path := folder / "pyproject.toml").is_file() and (config := read_config(path)):
            return config, path
    return Config(), None
