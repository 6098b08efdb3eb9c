"""A tensor-parallel MLP with a mistake: one constraint forgets the `data` axis, so every device gets the whole batch.

shardflow analyze examples/mistake.py:build
shardflow analyze examples/mistake.py:build_fixed
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardflow


def mlp(x, up, down):
    hidden = jax.nn.relu(x @ up)
    hidden = jax.lax.with_sharding_constraint(hidden, P(None, "model"))
    return x + hidden @ down


def fixed_mlp(x, up, down):
    hidden = jax.nn.relu(x @ up)
    hidden = jax.lax.with_sharding_constraint(hidden, P("data", "model"))
    return x + hidden @ down


def program(fn):
    x = jax.ShapeDtypeStruct((16384, 4096), jnp.bfloat16)
    up = jax.ShapeDtypeStruct((4096, 16384), jnp.bfloat16)
    down = jax.ShapeDtypeStruct((16384, 4096), jnp.bfloat16)
    shardings = (P("data"), P(None, "model"), P("model"))
    return shardflow.Program(fn, x, up, down, mesh={"data": 4, "model": 2}, in_shardings=shardings)


def build():
    return program(mlp)


def build_fixed():
    return program(fixed_mlp)
