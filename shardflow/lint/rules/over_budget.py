"""The program communicates more than a budget in the configuration allows.

A budget limits the bytes that one device sends in one call: in all, for a kind of collective, or for a mesh axis. A
loop of unknown length counts as one trip.

## Example

```python
def fn(x, w):
    return x @ w  # expect: SF701


args = array((1024, 1024), None, "model"), array((1024, 1024), "model")
options = {"config": shardflow.Config(budgets=[{"axis": "model", "bytes": "1 MiB"}])}
```

## Instead

```python
def fn(x, w):
    return x @ w


args = array((1024, 1024)), array((1024, 1024), None, "model")
```
"""

from collections import Counter
from collections.abc import Iterator

from shardflow.errors import ShardflowError, did_you_mean
from shardflow.lint.draft import Draft, Subject
from shardflow.model.mesh import part_of
from shardflow.model.sizes import format_bytes
from shardflow.model.traffic import traffic
from shardflow.model.values import Related, Source

CODE, SEVERITY, WORKS_ON_TEXT = "SF701", "error", True


def check(subject: Subject) -> Iterator[Draft]:
    facts = subject.facts
    for budget in subject.config.budgets:
        if (
            budget.axis is not None
            and budget.axis not in facts.mesh
            and (hint := did_you_mean(budget.axis, facts.mesh))
        ):
            raise ShardflowError(f"A budget is for the axis `{budget.axis}`, which is not in the mesh.{hint}")
        counted = [
            each
            for each in facts.collectives
            if budget.kind in (None, each.kind)
            and (budget.axis is None or budget.axis in (part_of(axis, facts.mesh).name for axis in each.axes))
        ]
        by_line: Counter[Source] = Counter()
        for each in counted:
            by_line[each.source] += traffic(each)
        if (total := by_line.total()) > budget.bytes:
            (source, most), *others = by_line.most_common(5)
            equation = next(each.equation for each in counted if each.source == source)
            what = (f"{budget.kind} traffic" if budget.kind else "traffic") + (
                f" over `{budget.axis}`" * bool(budget.axis)
            )
            yield Draft(
                source,
                f"{what} is {format_bytes(total)}, and its budget is {format_bytes(budget.bytes)}",
                "see why with `shardflow explain`, or raise the budget",
                f"sends {format_bytes(most)}",
                None if equation is None else facts.equations[equation],
                bytes=total,
                cause=budget,
                related=[Related(line.file, line.line, f"sends {format_bytes(size)}") for line, size in others],
            )
