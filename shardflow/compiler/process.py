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
from pathlib import Path
from typing import Any, NamedTuple

from shardflow.compiler import worker
from shardflow.compiler.job import Job
from shardflow.errors import ShardflowError

TIMEOUT_VARIABLE = "SHARDFLOW_COMPILER_TIMEOUT"
DEFAULT_TIMEOUT = 900.0

# Dump flags lose tags or collectives, a TPU flag aborts a CPU compiler, and log settings hide its warnings.
_HIDDEN = ("XLA_", "TF_XLA_", "TF_CPP_", "LIBTPU_", "TPU_", "MEGASCALE_", "JAX_")


class Compiler:
    """A worker, which takes one job."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path, timeout: float) -> None:
        self.process, self.folder, self._timeout = process, folder, timeout
        self._deadline, self._answered = 0.0, 0

    def submit(self, job: Job) -> Dumps:
        """Partition the job. One for a single device is taken as far as the place where that would happen."""
        (self.folder / worker.DUMP_FOLDER).mkdir()
        stages = _PARTITIONED if job.devices > 1 else _SINGLE_DEVICE
        self.begin(job, passes=stages.passes)
        return Dumps(self, stages)

    def begin(self, job: Job, **settings: Any) -> None:
        (self.folder / worker.MODULE_FILE).write_bytes(job.module)
        self._job, self._deadline = job, time.monotonic() + self._timeout
        self._send(job.settings() | settings)

    def _send(self, data: Any) -> None:
        assert self.process.stdin is not None
        rest = memoryview(json.dumps(data).encode() + b"\n")
        with contextlib.suppress(BrokenPipeError):  # its log says why it has gone
            while rest:
                rest = rest[self.process.stdin.write(rest) :]

    def wait_until(self, is_ready: Callable[[], bool]) -> bool:
        """Answer the worker's calls meanwhile. False if it finishes or dies first."""
        while True:
            status = self.process.poll()
            with open(self.folder / "status", "rb") as messages:
                messages.seek(self._answered)
                message = messages.readline()
            if is_ready():
                return True
            if message.startswith(b"[") and message.endswith(b"\n"):
                self._answered += len(message)
                name, arguments = json.loads(message)
                self._send(worker.to_wire(self._job.call_back(name, *worker.from_wire(arguments))))
            elif status is not None or message.startswith(worker.FINISHED.encode()):
                return False
            if time.monotonic() > self._deadline:
                raise ShardflowError(
                    f"XLA was not done with the program after {self._timeout:g} s, and was stopped. To wait longer, "
                    f"set {TIMEOUT_VARIABLE} to a number of seconds."
                )
            time.sleep(0.005)

    def failure(self) -> tuple[str, str]:
        """What the compiler did in place of finishing, and the gist of its log."""
        status = self.process.poll()
        log = (self.folder / "log").read_text(encoding="utf-8", errors="replace")
        return "rejected the program" if status is None else f"crashed (exit status {status})", _gist(log)


class _Stages(NamedTuple):
    passes: str
    before: str
    after: str
    later: str
    """A dump is surely whole once the next pass has begun to write its own."""


_PARTITIONED = _Stages(
    "spmd-partitioning|control-dep-rewriter",
    "before_spmd-partitioning",
    "after_spmd-partitioning",
    "after_control-dep-rewriter",
)
_SINGLE_DEVICE = _Stages("sub-byte-size-setter", "before_sub-byte", "before_sub-byte", "after_sub-byte")


class Dumps:
    """The two modules of a job. Each is waited for when it is asked for."""

    def __init__(self, compiler: Compiler, stages: _Stages) -> None:
        self._compiler, self._stages = compiler, stages

    def before(self) -> str:
        """HLO text with a sharding on each instruction."""
        return self._read(self._stages.before)

    def after(self) -> str:
        """The same for one device, with collectives."""
        text = self._read(self._stages.after)
        self._compiler.process.kill()  # the rest of the compile would only compete for the processor
        return text

    def _path(self, stage: str) -> Path | None:
        return min((self._compiler.folder / worker.DUMP_FOLDER).glob(f"*.{stage}*.txt"), default=None)

    def _is_whole(self, stage: str) -> bool:
        """The entry computation is printed last."""
        text = path.read_bytes() if (path := self._path(stage)) else b""
        return text.endswith(b"\n}\n\n") and b"\nENTRY " in text

    def _read(self, stage: str) -> str:
        if not self._compiler.wait_until(lambda: self._is_whole(stage) or bool(self._path(self._stages.later))):
            how, gist = self._compiler.failure()
            raise ShardflowError(
                f"XLA {how} before partitioning it. A real compile is likely to fail too.\n{gist}".rstrip()
            )
        if (path := self._path(stage)) is None:
            raise ShardflowError(
                f"The compiler wrote no module {stage.partition('_')[0]} partitioning, so nothing can be said about "
                "this program. Check that the temporary folder has space, and that this version of jaxlib is supported."
            )
        return path.read_text(encoding="utf-8", errors="replace")


@contextlib.contextmanager
def start_compiler(*arguments: str, **variables: str) -> Iterator[Compiler]:
    """Start a worker now, so that it loads while the program is traced."""
    timeout = _timeout()
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise ShardflowError("jaxlib is not installed. Run `pip install jaxlib`.")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN)}
    packages = str(Path(jaxlib.origin).parents[1])
    with (
        tempfile.TemporaryDirectory(prefix="shardflow-", ignore_cleanup_errors=True) as folder,
        open(Path(folder, "log"), "wb") as log,
        open(Path(folder, "status"), "wb") as status,
        subprocess.Popen(
            [sys.executable, "-P", worker.__file__, folder, str(os.getpid()), packages, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=status,
            stderr=log,
            env=environment | variables | {"JAX_PLATFORMS": "cpu", "TMPDIR": folder, "TPU_LOG_DIR": folder},
            start_new_session=True,  # a signal to the parent's group must leave the worker able to clean up
        ) as process,
    ):
        try:
            yield Compiler(process, Path(folder), timeout)
        finally:
            process.kill()
            process.wait()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
