"""Finding the rule of an equation."""

from __future__ import annotations

import shardflow.dims.families  # noqa: F401  (fills the table)
from shardflow.dims.rule import DimRule
from shardflow.dims.table import RULES, Op


def rule_of(primitive: str, op: Op) -> DimRule | None:
    """The rule for one use of a primitive, or None when it has no rule that fits these operands."""
    maker = RULES.get(primitive)
    try:
        rule = maker(op) if maker else None
    except (AttributeError, LookupError, ValueError):  # another library's primitive may have the name of one of JAX's
        return None
    return rule if rule is not None and fits(rule, op) else None


def fits(rule: DimRule, op: Op) -> bool:
    return [*map(len, rule.inputs), None, *map(len, rule.outputs)] == [
        *map(len, op.inputs),
        None,
        *map(len, op.outputs),
    ]
