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
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardflow.compiler import worker
from shardflow.compiler.job import Job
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

    def submit(self, job: Job) -> Dumps:
        (self.folder / worker.DUMP_FOLDER).mkdir()
        (self.folder / worker.MODULE_FILE).write_bytes(job.module)
        self.send(job.settings())
        return Dumps(self, job)

    def send(self, data: Any) -> None:
        assert self.process.stdin is not None
        rest = memoryview(json.dumps(data).encode() + b"\n")
        with contextlib.suppress(BrokenPipeError):  # its log says why it has gone
            while rest:
                rest = rest[self.process.stdin.write(rest) :]


class Dumps:
    """The two modules of a job. Each is waited for when it is asked for."""

    def __init__(self, compiler: Compiler, job: Job) -> None:
        self._compiler, self._job, self._folder = compiler, job, compiler.folder / worker.DUMP_FOLDER
        self._deadline, self._answered = time.monotonic() + compiler.timeout, 0

    def before(self) -> str:
        """HLO text with a sharding on each instruction."""
        self._wait_until(lambda: self._is_whole("before") or self._is_partitioned())
        return self._read("before")

    def after(self) -> str:
        """The same for one device, with collectives."""
        self._wait_until(lambda: self._is_whole("after") or self._is_partitioned())
        self._compiler.process.kill()  # the rest of the compile would only compete for the processor
        return self._read("after")

    def _is_partitioned(self) -> bool:
        """A dump is surely whole once the next pass has begun to write its own."""
        return any(self._folder.glob("*after_control-dep-rewriter*"))

    def _path(self, stage: str) -> Path | None:
        return min(self._folder.glob(f"*.{stage}_spmd-partitioning*.txt"), default=None)

    def _is_whole(self, stage: str) -> bool:
        """The entry computation is printed last."""
        text = path.read_bytes() if (path := self._path(stage)) else b""
        return text.endswith(b"\n}\n\n") and b"\nENTRY " in text

    def _read(self, stage: str) -> str:
        if (path := self._path(stage)) is None:
            raise ShardflowError(
                f"The compiler wrote no module {stage} partitioning, so nothing can be said about this program. "
                "Check that the temporary folder has space, and that this version of jaxlib is supported."
            )
        return path.read_text(encoding="utf-8", errors="replace")

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Answer the worker's calls meanwhile."""
        compiler = self._compiler
        while True:
            status = compiler.process.poll()
            with open(compiler.folder / "status", "rb") as messages:
                messages.seek(self._answered)
                message = messages.readline()
            if is_ready():
                return
            if message.startswith(b"[") and message.endswith(b"\n"):
                self._answered += len(message)
                name, arguments = json.loads(message)
                compiler.send(worker.to_wire(self._job.call_back(name, *worker.from_wire(arguments))))
            elif status is not None or message.startswith(worker.FINISHED.encode()):
                how = "rejected the program" if status is None else f"crashed (exit status {status})"
                log = (compiler.folder / "log").read_text(encoding="utf-8", errors="replace")
                raise ShardflowError(
                    f"XLA {how} before partitioning it. A real compile is likely to fail too.\n{_gist(log)}".rstrip()
                )
            if time.monotonic() > self._deadline:
                raise ShardflowError(
                    f"XLA had not partitioned the program after {compiler.timeout:g} s, and was stopped. To wait "
                    f"longer, set {TIMEOUT_VARIABLE} to a number of seconds."
                )
            time.sleep(0.005)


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
