"""The portable estimates of traffic and of peak memory beside the TPU compiler's, as Markdown.

    python -m benchmarks.accuracy [--hardware tpu-v5e]

It needs libtpu and no TPU, and takes about ten minutes.
"""

import argparse
import os
import statistics

os.environ["JAX_PLATFORMS"] = "cpu"

import shardflow
from benchmarks.held_out import HELD_OUT
from benchmarks.programs import DEVELOPMENT
from shardflow.model.mesh import part_of
from shardflow.model.traffic import traffic

MIB = 2**20
NEGLIGIBLE = MIB // 16
"""An axis that carries only scalars would be an easy match."""


def traffic_over(axis, report):
    """A collective counts for each axis that it crosses."""
    crossing = (each for each in report.collectives if axis in (part_of(a, report.mesh).name for a in each.axes))
    return sum(map(traffic, crossing))


def error(ours, theirs):
    return ours / theirs - 1 if theirs else float("inf")


def cells(ours, theirs):
    return f"{ours / MIB:,.1f} | {theirs / MIB:,.1f} | {error(ours, theirs):+.0%}"


def compare(title, programs, hardware):
    print(f"\n{title}\n\n| Program | Axis | Traffic | TPU's | Error | Peak | TPU's | Error |\n|---|---|{'---:|' * 6}")
    errors = {"traffic": [], "peak": []}
    for name, build in programs.items():
        reports = [shardflow.analyze(build(), hardware=hardware, compiler=each) for each in ("portable", "tpu")]
        peaks = [report.memory.peak for report in reports]
        errors["peak"].append(abs(error(*peaks)))
        first = name, cells(*peaks)
        for axis, size in reports[0].mesh.items():
            if max(sent := [traffic_over(axis, report) for report in reports]) > NEGLIGIBLE:
                errors["traffic"].append(abs(error(*sent)))
                print(
                    f"| {first[0]} | {axis}={size} | {cells(*sent)} | {first[1]} |".replace("|  |", "| |"), flush=True
                )
                first = "", "| |"
    print()
    for what, found in errors.items():
        print(f"{what}: median error {statistics.median(found):.1%}, worst {max(found):.0%}, of {len(found)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hardware", default="tpu-v5e")
    chip = parser.parse_args().hardware
    compare("Held out", HELD_OUT, chip)
    compare("Development", DEVELOPMENT, chip)
