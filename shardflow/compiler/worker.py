"""The process that runs XLA. It is started by its path and imports only jaxlib, so that it is ready quickly.

It reads one line of settings from stdin, and compiles the module in its folder until the parent, having seen the
partitioner's dumps, kills it. If the parent goes first, the worker removes the folder and ends.

`custom_partitioning` has the partitioner call the user's Python. The worker writes each such call to stdout as a line
of JSON, and the parent, which has that Python, answers on stdin.
"""

from __future__ import annotations

import functools
import json
import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

MODULE_FILE = "module.mlirbc"
DUMP_FOLDER = "dump"
FINISHED = "finished"
_FRONTEND = "mhlo.frontend_attributes"
_CALLBACKS = ("propagate_user_sharding", "partition", "infer_sharding_from_operands")


def to_wire(value: Any) -> Any:
    """The arguments or the result of a partitioner's callback, as JSON data."""
    if isinstance(value, list | tuple):
        return list(map(to_wire, value))
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    return None if value is None else {type(value).__name__: str(value)}


def from_wire(data: Any) -> Any:
    from jaxlib import xla_client

    if not isinstance(data, dict):
        return None if data is None else tuple(map(from_wire, data))
    ((kind, text),) = data.items()
    return {"bytes": bytes.fromhex, "Shape": xla_client.Shape, "HloSharding": xla_client.HloSharding.from_string}[kind](
        text
    )


def _ask_parent(callback: str, *arguments: Any) -> Any:
    print(json.dumps([callback, to_wire(arguments)]), flush=True)
    return from_wire(json.loads(sys.stdin.readline()))


def _compile_module(
    client: Any,
    bytecode: bytes,
    dumps: Path,
    *,
    devices: int,
    to_parameters: Sequence[bool],
    to_outputs: Sequence[bool],
    use_shardy: bool,
    axis_names: Sequence[str],
) -> None:
    import numpy as np
    from jaxlib import xla_client

    options = xla_client.CompileOptions()
    options.num_partitions, options.num_replicas = devices, 1
    options.device_assignment = xla_client.DeviceAssignment.create(np.zeros((1, devices), int))  # never run
    build = options.executable_build_options
    build.use_spmd_partitioning, build.use_shardy_partitioner = True, use_shardy
    build.allow_spmd_sharding_propagation_to_parameters = list(to_parameters)
    build.allow_spmd_sharding_propagation_to_output = list(to_outputs)
    build.debug_options.xla_dump_to = str(dumps)
    build.debug_options.xla_dump_hlo_pass_re = "spmd-partitioning|control-dep-rewriter"
    build.debug_options.xla_dump_hlo_as_text = True

    module = _with_plain_axis_names(_parse(bytecode), axis_names)
    if b"num_batch_dims" in bytecode:
        for target in _batched_custom_calls(module):
            xla_client.register_custom_call_as_batch_partitionable(target)
    callbacks = (functools.partial(_ask_parent, name) for name in _CALLBACKS)
    xla_client.register_custom_call_partitioner(
        "CustomSPMDPartitioning", *callbacks, can_side_effecting_have_replicated_sharding=True
    )
    client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)


def _parse(source: bytes | str) -> Any:
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    mhlo.register_mhlo_dialect(context)
    for dialect in (chlo, sdy, stablehlo):
        dialect.register_dialect(context)
    return ir.Module.parse(source, context)


def _with_plain_axis_names(module: Any, axis_names: Sequence[str]) -> Any:
    """XLA aborts on an axis name that needs escaping, or drops every sharding. Only positions are read back."""
    odd = [name for name in axis_names if not re.fullmatch(r"[\w.-]+", name, re.ASCII)]
    if not odd:
        return module
    text = module.operation.get_asm(enable_debug_info=True)
    for index, name in enumerate(odd):
        escaped = "".join(
            "\\\\" if byte == ord("\\") else chr(byte) if 32 <= byte < 127 and byte != ord('"') else f"\\{byte:02X}"
            for byte in name.encode()
        )
        text = text.replace(f'"{escaped}"', f'"shardflow_axis_{index}"')
    return _parse(text)


def _batched_custom_calls(module: Any) -> set[str]:
    """JAX registers these as partitionable along their batch when it is imported. Unregistered, they are gathered."""
    from jaxlib.mlir import ir

    targets = set()

    def visit(op: Any) -> Any:
        attributes = op.attributes if op.name == "stablehlo.custom_call" else {}
        if _FRONTEND in attributes and "num_batch_dims" in ir.DictAttr(attributes[_FRONTEND]):
            targets.add(ir.StringAttr(attributes["call_target_name"]).value)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return targets


def _abandon(folder: str) -> None:
    # Replacing the process stops the compiler's threads, which could otherwise write into the folder again.
    cleanup = "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True)"
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", cleanup, folder])


def _watch_parent(parent: int, folder: str) -> None:
    # The end of stdin is no sign: a process that the parent forked may hold the pipe open.
    while os.getppid() == parent:
        time.sleep(0.1)
    _abandon(folder)


def main(folder: str, parent: str, packages: str) -> None:
    threading.Thread(target=_watch_parent, args=(int(parent), folder), daemon=True).start()
    if packages not in sys.path:  # the parent found jaxlib in a place of its own
        sys.path.insert(0, packages)
    from jaxlib import xla_client

    client = xla_client.make_cpu_client(num_devices=1)
    line = sys.stdin.readline()
    if not line:
        _abandon(folder)
    try:
        _compile_module(client, Path(folder, MODULE_FILE).read_bytes(), Path(folder, DUMP_FOLDER), **json.loads(line))
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
    print(FINISHED, flush=True)
    sys.stdin.readline()  # the folder needs a keeper until the parent has read it
    _abandon(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
