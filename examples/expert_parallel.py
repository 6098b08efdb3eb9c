"""Expert parallelism with `shard_map`: tokens travel to their expert's device in one all-to-all, and back in another.

shardflow analyze examples/expert_parallel.py:build
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardflow

EXPERTS, CAPACITY = 16, 256


@jax.shard_map(in_specs=(P("expert"), P(), P("expert")), out_specs=P("expert"))
def mixture(tokens, router, experts):
    gates, chosen = jax.lax.top_k(jax.nn.softmax(tokens @ router).T, CAPACITY)  # each expert picks its tokens
    sent = jax.lax.all_to_all(tokens[chosen], "expert", split_axis=0, concat_axis=1, tiled=True)
    answers = jnp.einsum("ecd,edf->ecf", sent, experts)
    returned = jax.lax.all_to_all(answers, "expert", split_axis=1, concat_axis=0, tiled=True)
    return tokens.at[chosen].add(gates[..., None] * returned)


def build():
    tokens = jax.ShapeDtypeStruct((32768, 2048), jnp.bfloat16)
    router = jax.ShapeDtypeStruct((2048, EXPERTS), jnp.bfloat16)
    experts = jax.ShapeDtypeStruct((EXPERTS, 2048, 2048), jnp.bfloat16)
    shardings = (P("expert"), P(), P("expert"))
    return shardflow.Program(mixture, tokens, router, experts, mesh={"expert": 8}, in_shardings=shardings)
