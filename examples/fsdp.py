"""FSDP with a scan over layers: each weight is gathered just before it is used, and its gradient is scattered again.

shardflow analyze examples/fsdp.py:build --mesh data=256
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardflow

WEIGHTS = P(None, "data")  # [layer, in, out]


@jax.checkpoint
def layer(x, weight):
    y = jax.lax.with_sharding_constraint(x @ weight, P("data"))
    return x + jnp.tanh(y), None


def loss(weights, x):
    y, _ = jax.lax.scan(layer, x, weights)
    return jnp.mean(y**2)


def step(weights, x):
    return weights - 0.1 * jax.grad(loss)(weights, x)


def build():
    weights = jax.ShapeDtypeStruct((24, 4096, 4096), jnp.bfloat16)
    x = jax.ShapeDtypeStruct((65536, 4096), jnp.bfloat16)
    return shardflow.Program(
        step, weights, x, mesh={"data": 8}, in_shardings=(WEIGHTS, P("data")), out_shardings=WEIGHTS, donate_argnums=0
    )
