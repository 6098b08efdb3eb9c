"""The user's arguments and jit options, made abstract and bound to the mesh."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardflow.capture.internals import declared_sharding, unwrap_jit
from shardflow.capture.specs import entries_of, sizes_of
from shardflow.errors import ShardflowError, did_you_mean
from shardflow.model.mesh import format_mesh, format_spec, size_of
from shardflow.program import Program

_SHARDING_OPTIONS = ("in_shardings", "out_shardings")


@dataclass(frozen=True)
class Call:
    """A function that is not jitted, with the arguments and the options to jit it with."""

    fn: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    options: Mapping[str, Any]

    def shardings(self) -> Iterator[Any]:
        yield from map(declared_sharding, filter(is_array_like, jax.tree.leaves((self.args, dict(self.kwargs)))))
        yield from jax.tree.leaves([self.options.get(name) for name in _SHARDING_OPTIONS])

    def is_static(self, position: int) -> bool:
        numbers, names = (self.options.get(f"static_arg{kind}") for kind in ("nums", "names"))
        if numbers is not None:
            return any(number in (position, position - len(self.args)) for number in np.ravel(numbers))
        return self.argument_names()[position] in ((names,) if isinstance(names, str) else names or ())

    def argument_names(self) -> list[str]:
        try:
            parameters = list(inspect.signature(self.fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "args")
        return [named[i] if i < len(named) else f"{rest}[{i - len(named)}]" for i in range(len(self.args))]


def call_of(program: Program) -> Call:
    """Take a jitted function apart. Jitting it again would drop its donation and demote its shardings."""
    fn, options = unwrap_jit(program.fn)
    given = {name: value for name, value in program.jit_options.items() if value is not None}
    for family in ("static", "donate"):  # JAX works out the names from the numbers, and the reverse
        if any(name.startswith(family) for name in given):
            options = {name: value for name, value in options.items() if not name.startswith(family)}
    return Call(fn, program.args, program.kwargs, options | given)


def is_array_like(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, np.generic | type)


def bound_to(call: Call, mesh: Mesh | None) -> Call:
    """`call` with no data in it, and with each sharding moved to `mesh` by axis name."""

    def bind(tree: Any, name: str) -> Any:
        if not any(map(is_array_like, jax.tree.leaves(tree))):
            return tree  # it may be static, and compared by identity
        return jax.tree.map_with_path(lambda path, leaf: _abstract(leaf, name + jax.tree_util.keystr(path), mesh), tree)

    options = dict(call.options)
    for name in _SHARDING_OPTIONS:
        if name in options:
            options[name] = jax.tree.map_with_path(
                lambda path, leaf, name=name: _rebound(leaf, f"`{name}{jax.tree_util.keystr(path)}`", mesh),
                options[name],
            )
    args = tuple(map(bind, call.args, call.argument_names()))
    _check_in_shardings(call, options.get("in_shardings"))
    return Call(call.fn, args, {name: bind(tree, name) for name, tree in call.kwargs.items()}, options)


def _check_in_shardings(call: Call, shardings: Any) -> None:
    """JAX 0.10 does not say which argument it is that does not divide."""
    names = call.argument_names()
    traced = [index for index in range(len(call.args)) if not call.is_static(index)]
    args = tuple(call.args[index] for index in traced)
    try:
        prefix = tuple(shardings) if isinstance(shardings, list) else shardings
        spread = jax.tree.leaves(jax.tree.broadcast(prefix, args, is_leaf=_is_none), is_leaf=_is_none)
    except ValueError:  # JAX explains a tree of the wrong shape well
        return
    for (path, leaf), sharding in zip(jax.tree.leaves_with_path(args, is_leaf=_is_none), spread, strict=False):
        if isinstance(sharding, NamedSharding) and is_array_like(leaf):
            subject = f"The argument `{names[traced[path[0].idx]]}{jax.tree_util.keystr(path[1:])}`"
            _check_divides(tuple(leaf.shape), sharding, subject)


def _is_none(value: Any) -> bool:
    return value is None


def _abstract(leaf: Any, path: str, mesh: Mesh | None) -> Any:
    if not is_array_like(leaf) or isinstance(leaf, jax.Ref):
        return leaf
    subject = f"The argument `{path}`"
    sharding = declared_sharding(leaf)
    if isinstance(sharding, NamedSharding | PartitionSpec):
        sharding = _rebound(sharding, subject, mesh)
        _check_divides(tuple(leaf.shape), sharding, subject)
    elif isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices > 1:
        if not sharding.is_fully_replicated:
            raise ShardflowError(f"{subject} has a {type(sharding).__name__}. Give it a NamedSharding on the mesh.")
        sharding = mesh and NamedSharding(mesh, PartitionSpec())
    else:
        sharding = None  # on one device, or on none: the compiler chooses
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=getattr(leaf, "weak_type", False))


def _rebound(sharding: Any, subject: str, mesh: Mesh | None) -> Any:
    sharding = getattr(sharding, "sharding", sharding)  # a Format also has a memory layout, which moves no data
    if not isinstance(sharding, NamedSharding | PartitionSpec):
        return sharding
    if mesh is None:
        return None
    spec = sharding if isinstance(sharding, PartitionSpec) else sharding.spec
    sizes = sizes_of(mesh)
    for axis in (*(axis for axes in entries_of(spec) for axis in axes or ()), *map(str, spec.unreduced | spec.reduced)):
        if axis not in sizes:
            raise ShardflowError(
                f"{subject} is sharded over `{axis}`, which is not in the mesh {format_mesh(sizes)}."
                f"{did_you_mean(axis, sizes)} Add it to the mesh, with size 1 if it is unused, or change the spec."
            )
    try:
        return NamedSharding(mesh, spec, memory_kind=getattr(sharding, "memory_kind", None))
    except Exception as error:
        raise ShardflowError(f"{subject} has a spec that does not fit the mesh: {error}") from None


def _check_divides(shape: tuple[int, ...], sharding: NamedSharding | None, subject: str) -> None:
    if sharding is None:
        return
    entries, sizes = entries_of(sharding.spec), sizes_of(sharding.mesh)
    if any(entries[len(shape) :]):
        raise ShardflowError(
            f"{subject} has shape {list(shape)} and the spec {format_spec(tuple(entries))}, which has more "
            "dimensions. Shorten the spec."
        )
    for dim, (size, axes) in enumerate(zip(shape, entries, strict=False)):
        if axes and size % (shards := size_of(axes, sizes)):
            raise ShardflowError(
                f"{subject} has shape {list(shape)}, and dimension {dim} does not divide into the {shards} shards of "
                f"`{'`, `'.join(axes)}`. Pad it to {-(-size // shards) * shards}, or change the spec or the mesh."
            )
