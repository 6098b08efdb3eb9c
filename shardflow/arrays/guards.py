"""Telling JAX's arrays, and things that are shaped like arrays, from everything else."""

from __future__ import annotations

from typing import Any, Protocol, TypeGuard, runtime_checkable

import jax


@runtime_checkable
class Shaped(Protocol):
    """Anything with a shape and a dtype: an array of any library, a `jax.ShapeDtypeStruct`, a class of your own."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...


def is_array(x: object) -> TypeGuard[jax.Array]:
    """Whether `x` is a JAX array: concrete, traced or of keys. NumPy's arrays are not."""
    # The type comes first, as `isinstance` reads attributes of `x`, which may raise. Not each tracer is an array's.
    return is_array_type(type(x)) and isinstance(x, jax.Array)


def is_array_type(t: object) -> TypeGuard[type[jax.Array]]:
    """Whether `t` is `jax.Array` or a class that implements it. Anything that is not a class gives False."""
    return issubclass(type(t), type) and any(base is jax.Array or base is jax.core.Tracer for base in t.__mro__)  # type: ignore[attr-defined]
