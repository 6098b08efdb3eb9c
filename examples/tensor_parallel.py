"""Tensor parallelism: the hidden units of an MLP are split, so one sum after the second matmul is all it needs.

shardflow render examples/tensor_parallel.py:build
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardflow


def mlp(x, up, down):
    hidden = jax.nn.relu(x @ up)
    return x + hidden @ down


def build():
    x = jax.ShapeDtypeStruct((16384, 4096), jnp.bfloat16)
    up = jax.ShapeDtypeStruct((4096, 16384), jnp.bfloat16)
    down = jax.ShapeDtypeStruct((16384, 4096), jnp.bfloat16)
    shardings = (P("data"), P(None, "model"), P("model"))
    return shardflow.Program(mlp, x, up, down, mesh={"data": 2, "model": 4}, in_shardings=shardings)
