"""Decompositions and solvers. Leading dimensions are a batch; each matrix is needed whole."""

from __future__ import annotations

from collections.abc import Sequence

from shardflow.dims.rule import DimRule, make_rule
from shardflow.dims.table import Op, rule_for


def _batched(op: Op, inputs: Sequence[str], outputs: Sequence[str]) -> DimRule:
    """Operands and results by the letters of their trailing dimensions. `_` is a dimension of its own."""
    batch = list(range(len(op.inputs[0]) - len(inputs[0])))
    cores = [
        [(index, place) if letter == "_" else letter for place, letter in enumerate(core)]
        for index, core in enumerate((*inputs, *outputs[: len(op.outputs)]))
    ]
    dims = [[*batch, *core] for core in cores]
    return make_rule(dims[: len(inputs)], dims[len(inputs) :], whole=[dim for core in cores for dim in core])


def _signature(primitive: str, signature: str) -> None:
    inputs, outputs = (side.split() for side in signature.split("->"))
    rule_for(primitive)(lambda op: _batched(op, inputs, outputs))


_signature("cholesky", "mn -> mn")
_signature("cholesky_update", "mn n -> mn")
_signature("eigh", "m_ -> mk k")
_signature("geqp3", "mn n -> mn n _")
_signature("geqrf", "mn -> mn _")
_signature("hessenberg", "mn -> mn _")
_signature("householder_product", "mn _ -> mn")
_signature("lu", "mn -> mn _ m")
_signature("lu_pivots_to_permutation", "_ -> _")
_signature("ormqr", "__ _ mn -> mn")
_signature("qr", "mn -> mk kn n")
_signature("schur", "m_ -> __ m_")
_signature("symmetric_product", "m_ m_ -> m_")
_signature("tridiagonal", "mn -> mn _ _ _")
_signature("tridiagonal_solve", "m m m mn -> mn")


@rule_for("eig")
def eig(op: Op) -> DimRule:
    return _batched(op, ["m_"], ["k", "mk", "mk"])


@rule_for("svd")
def svd(op: Op) -> DimRule:
    return _batched(op, ["mn"], ["k", "m_", "_n"] if op.params["full_matrices"] else ["k", "mk", "kn"])


@rule_for("triangular_solve")
def triangular_solve(op: Op) -> DimRule:
    """The solution of `a @ x = b` has the columns of `a` as its rows, and `b` has the rows of `a`."""
    a = "ji" if op.params["transpose_a"] else "ij"
    return _batched(op, [a, "in"], ["jn"]) if op.params["left_side"] else _batched(op, [a, "nj"], ["ni"])
