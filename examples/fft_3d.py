"""A 3-D FFT by pencils: each pass transforms the dimension that is whole, and an all-to-all makes the next one whole.

shardflow render examples/fft_3d.py:build
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardflow


def fft_along(field, axis, spec):
    # Without `shard_map`, JAX 0.10 gathers the other dimensions of an FFT too.
    return jax.shard_map(lambda pencil: jnp.fft.fft(pencil, axis=axis), in_specs=spec, out_specs=spec)(field)


def fft_3d(field):
    field = fft_along(field, 2, P("rows", "columns", None))
    field = fft_along(field, 1, P("rows", None, "columns"))
    return fft_along(field, 0, P(None, "rows", "columns"))


def build():
    field = jax.ShapeDtypeStruct((512, 512, 512), jnp.complex64)
    return shardflow.Program(fft_3d, field, mesh={"rows": 4, "columns": 2}, in_shardings=P("rows", "columns"))
