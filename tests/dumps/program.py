"""The program of the HLO files in this folder.

`python program.py v5e:2x4 > tpu.txt` compiles it for a TPU, with libtpu and no hardware.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def layer(x, w):
    y = jax.lax.with_sharding_constraint(x @ w, P("data"))
    return jnp.tanh(y), None


def step(x, weights):
    x, _ = jax.lax.scan(layer, x, weights)
    ring = [(0, 1), (1, 0)]
    x = jax.shard_map(
        lambda x: jax.lax.ppermute(x, "model", ring), in_specs=P("data", "model"), out_specs=P("data", "model")
    )(x)
    return jax.lax.with_sharding_constraint(x.T @ x[:, :512], P(("model", "data")))


def arguments(mesh):
    x = jax.ShapeDtypeStruct((8192, 1024), "bfloat16", sharding=NamedSharding(mesh, P("data")))
    return x, jax.ShapeDtypeStruct((6, 1024, 1024), "bfloat16", sharding=NamedSharding(mesh, P(None, "data")))


if __name__ == "__main__":
    devices = topologies.get_topology_desc(sys.argv[1], platform="tpu").devices
    mesh = Mesh(np.array(devices).reshape(4, 2), ("data", "model"))
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        print(jax.jit(step).lower(*arguments(mesh)).compile().as_text())
