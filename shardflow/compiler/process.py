"""Starting, watching and ending the worker."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from shardflow.compiler import worker
from shardflow.compiler.job import Job, Partitioned, is_partitioned, read_dumps
from shardflow.errors import ShardflowError

TIMEOUT_VARIABLE = "SHARDFLOW_COMPILER_TIMEOUT"
DEFAULT_TIMEOUT = 900.0

# Dump flags lose tags or collectives, a TPU flag aborts a CPU compiler, and log settings hide its warnings.
_HIDDEN = ("XLA_", "TF_XLA_", "TF_CPP_", "LIBTPU_", "JAX_")


@dataclass(frozen=True)
class Compiler:
    process: subprocess.Popen[bytes]
    folder: Path
    timeout: float

    def partition(self, job: Job) -> Partitioned:
        dumps = self.folder / worker.DUMP_FOLDER
        dumps.mkdir()
        (self.folder / worker.MODULE_FILE).write_bytes(job.module)
        self._send(job.settings())
        with open(self.folder / "status", encoding="ascii") as messages:
            self._serve(job, messages, dumps)
        return Partitioned(*read_dumps(dumps), self._log())

    def _send(self, data: Any) -> None:
        assert self.process.stdin is not None
        rest = memoryview(json.dumps(data).encode() + b"\n")
        with contextlib.suppress(BrokenPipeError):  # its log says why it has gone
            while rest:
                rest = rest[self.process.stdin.write(rest) :]

    def _serve(self, job: Job, messages: TextIO, dumps: Path) -> None:
        """Answer the worker's calls until the partitioner has run."""
        deadline, message = time.monotonic() + self.timeout, ""
        while True:
            status = self.process.poll()
            message += messages.readline()
            if is_partitioned(dumps):
                return
            if message.startswith("[") and message.endswith("\n"):
                (name, arguments), message = json.loads(message), ""
                self._send(worker.to_wire(job.call_back(name, *worker.from_wire(arguments))))
            elif status is not None or message.startswith(worker.FINISHED):
                how = "rejected the program" if status is None else f"crashed (exit status {status})"
                raise ShardflowError(
                    f"XLA {how} before it had partitioned it. Compiling it with `jax.jit` is likely to fail too.\n"
                    f"{_gist(self._log())}".rstrip()
                )
            if time.monotonic() > deadline:
                raise ShardflowError(
                    f"XLA had not partitioned the program after {self.timeout:g} s, and was stopped. To wait longer, "
                    f"set {TIMEOUT_VARIABLE} to a number of seconds."
                )
            time.sleep(0.005)

    def _log(self) -> str:
        return (self.folder / "log").read_text(encoding="utf-8", errors="replace")


@contextlib.contextmanager
def start_compiler() -> Iterator[Compiler]:
    """Start a worker now, so that it loads while the program is traced."""
    timeout = _timeout()
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise ShardflowError("jaxlib is not installed. Run `pip install jaxlib`.")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN)}
    with (
        tempfile.TemporaryDirectory(prefix="shardflow-", ignore_cleanup_errors=True) as folder,
        open(Path(folder, "log"), "wb") as log,
        open(Path(folder, "status"), "wb") as status,
        subprocess.Popen(
            [sys.executable, "-P", worker.__file__, folder, str(os.getpid()), str(Path(jaxlib.origin).parents[1])],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=status,
            stderr=log,
            env=environment | {"JAX_PLATFORMS": "cpu"},
            start_new_session=True,  # a signal to the parent's group must leave the worker able to clean up
        ) as process,
    ):
        try:
            yield Compiler(process, Path(folder), timeout)
        finally:
            process.kill()
            process.wait()


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    with contextlib.suppress(ValueError):
        if (seconds := float(text or DEFAULT_TIMEOUT)) > 0:
            return seconds
    raise ShardflowError(f"{TIMEOUT_VARIABLE} is {text!r}. Set it to a number of seconds above 0.")


def _gist(log: str) -> str:
    """The first few lines that are neither a native stack trace nor a routine message."""
    noise = re.compile(r"\s*$|\s+@ |\*\*\* |[IW]\d{4} ")
    return "\n".join([line[:400] for line in log.splitlines() if not noise.match(line)][:4])
