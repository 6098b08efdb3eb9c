"""Data parallelism: every device has all the weights and a part of the batch, so only gradients are summed.

shardflow analyze examples/data_parallel.py:build
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardflow


def loss(params, images, labels):
    hidden = jnp.tanh(images @ params["hidden"])
    return jnp.mean((hidden @ params["readout"] - labels) ** 2)


def step(params, images, labels):
    grads = jax.grad(loss)(params, images, labels)
    return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, params, grads)


def build():
    params = {
        "hidden": jax.ShapeDtypeStruct((784, 1024), jnp.float32),
        "readout": jax.ShapeDtypeStruct((1024, 10), jnp.float32),
    }
    images = jax.ShapeDtypeStruct((8192, 784), jnp.float32)
    labels = jax.ShapeDtypeStruct((8192, 10), jnp.float32)
    return shardflow.Program(
        step, params, images, labels, mesh={"data": 8}, in_shardings=(P(), P("data"), P("data")), donate_argnums=0
    )
