"""PRNG keys and random bits. Shapes here are the keys' own, without the words that make up a key."""

from __future__ import annotations

from shardflow.dims.families.elementwise import bitcast, elementwise
from shardflow.dims.rule import DimRule, make_rule
from shardflow.dims.table import Op, dims_of, rule_for

rule_for("philox2x32 philox4x32 threefry2x32 threefry4x32")(elementwise)
rule_for("random_clone random_fold_in random_gamma random_gamma_grad random_poisson random_seed")(elementwise)
rule_for("random_unwrap random_wrap")(bitcast)


@rule_for("random_bits random_split")
def draw(op: Op) -> DimRule:
    """Each key gives an array of new dimensions."""
    return make_rule([dims_of(op.inputs[0])], [dims_of(op.outputs[0])])


@rule_for("iota_2x32_shape")
def counter(op: Op) -> DimRule:
    return make_rule([], map(dims_of, op.outputs))


@rule_for("rng_bit_generator")
def rng_bit_generator(op: Op) -> DimRule:
    state = [("state", dim) for dim in dims_of(op.inputs[0])]
    return make_rule([state], [state, dims_of(op.outputs[1])], whole=state)
