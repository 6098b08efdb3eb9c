"""A report with all that has been worked out about its causes."""

from __future__ import annotations

import dataclasses

from shardflow.causes.dataflow import Dataflow
from shardflow.causes.moves import Move, find_moves
from shardflow.causes.phrases import cause_of, moved_name, value_name
from shardflow.causes.roles import Roles
from shardflow.model.facts import Facts
from shardflow.model.values import Cause, Collective, Reshard, Value


class Inquiry:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.mesh, self.flow = facts, facts.mesh, Dataflow(facts)
        self.roles = Roles(self.flow)
        self.moves = find_moves(self.flow, self.roles)

    def name(self, value: Value) -> str:
        return value_name(self.flow, self.roles, value)

    def name_in(self, move: Move) -> str:
        return moved_name(self.flow, self.roles, move)

    def with_causes(self) -> tuple[tuple[Collective, ...], tuple[Reshard, ...]]:
        of_collective: dict[int, Cause] = {}
        of_reshard: dict[Reshard, Cause] = {}
        for move in self.moves:
            cause = cause_of(self.flow, self.roles, move)
            of_reshard.update(dict.fromkeys(move.shared, cause))
            for index in move.indices:
                of_collective.setdefault(index, cause)
        return (
            tuple(dataclasses.replace(each, cause=of_collective[i]) for i, each in enumerate(self.facts.collectives)),
            tuple(dataclasses.replace(each, cause=of_reshard[each]) for each in self.facts.reshards),
        )
