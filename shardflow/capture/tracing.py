"""From a function and its arguments to an outline and a lowered module. Nothing is run and nothing is allocated."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Literal, subjaxprs
from jax.sharding import AbstractMesh, Mesh

from shardflow import progress
from shardflow.capture.arguments import Call, bound_to, call_of
from shardflow.capture.internals import TracedProgram, ambient_mesh, is_tracing
from shardflow.capture.lowering import Lowered, lower
from shardflow.capture.meshes import JaxMesh, as_jax_mesh, choose_mesh, in_force, meshes_in, same_axes, with_types_of
from shardflow.capture.specs import sizes_of
from shardflow.capture.walk import outline_of
from shardflow.errors import ShardflowError
from shardflow.model.mesh import format_mesh
from shardflow.outline import Outline
from shardflow.program import Program
from shardflow.sources import Sources, blaming_user_code

# A trace depends on things that are not in JAX's cache key, such as Flax's logical axis rules. With a new value here
# for each analysis, no earlier trace is reused, and none of ours is handed to the user later.
_analysis = jax.make_user_context(default_value=None)
_numbers = itertools.count()
# Stand-in meshes are shared by the whole process. Tracing holds the GIL anyway.
_one_at_a_time = threading.RLock()

_NO_MESH = (
    "There is no mesh: no argument is sharded, and none is set. Pass one, such as `mesh={'data': 8}` or "
    "`--mesh data=8`, or give the arguments NamedShardings."
)


@dataclass(frozen=True)
class Captured:
    mesh: dict[str, int]
    outline: Outline
    lowered: Lowered


def capture(program: Program) -> Captured:
    if is_tracing():
        raise ShardflowError("A program cannot be analysed from inside jit, grad or vmap. Call shardflow outside them.")
    call, sources, ambient = call_of(program), Sources(), ambient_mesh()
    own = meshes_in(call.shardings())
    given = None if program.mesh is None else as_jax_mesh(program.mesh)
    if given is not None and isinstance(program.mesh, Mapping):
        given = with_types_of(given, own or meshes_in([ambient]))
    mesh = choose_mesh(given, own, ambient)

    with _one_at_a_time, _analysis(next(_numbers)):
        if mesh is None:
            mesh = _closed_over(call, ambient, sources)
        try:
            return _capture_on(mesh, call, ambient, sources)
        except ShardflowError:
            # Perhaps the function closes over a mesh that its arguments don't show.
            if (inner := _other_mesh(mesh, call, own, ambient)) is None:
                raise
        if not same_axes(inner, mesh):
            raise ShardflowError(
                f"The function closes over the mesh {format_mesh(sizes_of(inner))}, so it cannot be analysed on "
                f"{format_mesh(sizes_of(mesh))}. Build it for that mesh (a target can take a `mesh` parameter), or use "
                "bare PartitionSpecs inside it."
            )
        return _capture_on(inner, call, ambient, sources)


def _capture_on(mesh: JaxMesh, call: Call, ambient: JaxMesh | None, sources: Sources) -> Captured:
    sizes = sizes_of(mesh)
    with in_force(mesh, ambient) as concrete:
        progress.stage("Tracing")
        bound = bound_to(call, concrete)
        with blaming_user_code("The function could not be traced."):
            program = _trace(bound)
        progress.stage("Lowering")
        outline, tagged = outline_of(program, sizes, sources.definition_of(call.fn), sources)
        with blaming_user_code("The function could not be lowered."):
            lowered = lower(program, tagged, tuple(sizes))
    if lowered.job.devices != math.prod(sizes.values()):
        raise ShardflowError(
            f"JAX lowered the function for {lowered.job.devices} devices, and the mesh {format_mesh(sizes)} has "
            f"{math.prod(sizes.values())}. Put all of its shardings on that mesh."
        )
    if any(not same_axes(inner, mesh) for inner in _meshes_inside(program.jaxpr)):
        raise ShardflowError("The function uses a second mesh. Put all of its shardings on one.")
    return Captured(sizes, outline, lowered)


def _trace(call: Call) -> TracedProgram:
    return TracedProgram(jax.jit(call.fn, **call.options).trace(*call.args, **call.kwargs))


def _closed_over(call: Call, ambient: JaxMesh | None, sources: Sources) -> JaxMesh:
    """The mesh of a program that shows one only in its body."""
    try:
        with in_force(None, ambient):
            found = _meshes_inside(_trace(bound_to(call, None)).jaxpr)
    except Exception as error:
        raise ShardflowError(f"{_NO_MESH} Without one, tracing fails:\n{sources.describe(error)}") from error
    if not found:
        raise ShardflowError(_NO_MESH)
    return as_jax_mesh(found[0])


def _other_mesh(tried: JaxMesh, call: Call, own: list[JaxMesh], ambient: JaxMesh | None) -> JaxMesh | None:
    """A mesh other than `tried` that the function's body uses, if it can be traced in some way that shows one."""
    for mesh in dict.fromkeys((None, *own[:1], ambient, tried)):
        try:
            with in_force(mesh, ambient) as concrete:
                found = _meshes_inside(_trace(bound_to(call, concrete)).jaxpr)
        except Exception:
            continue
        for inner in found:
            # An abstract mesh inside may only echo the one in force.
            echo = mesh is not None and isinstance(inner, AbstractMesh) and same_axes(inner, mesh)
            stand_in = inner is concrete and not isinstance(mesh, Mesh)
            if not (echo or stand_in or inner is tried or inner is tried.abstract_mesh):
                return inner
    return None


def _meshes_inside(jaxpr: Any) -> list[JaxMesh]:
    found: dict[int, Any] = {}
    pending, seen = [jaxpr], set[int]()
    while pending:
        body = pending.pop()
        values = [getattr(const, "sharding", None) for const in getattr(body, "consts", ())]
        body = getattr(body, "jaxpr", body)
        for eqn in body.eqns:
            values += [getattr(atom.val, "sharding", None) for atom in eqn.invars if isinstance(atom, Literal)]
            for name in ("mesh", "sharding", "dst_sharding", "devices", "in_shardings", "out_shardings"):
                if (param := eqn.params.get(name)) is not None:
                    values += param if isinstance(param, tuple) else [param]
        found.update((id(value), value) for value in values)
        fresh = [inner for inner in subjaxprs(body) if id(inner) not in seen]
        seen.update(map(id, fresh))
        pending += fresh
    return meshes_in(found.values())
