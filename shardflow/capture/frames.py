"""The user's part of each equation's call stack."""

from __future__ import annotations

from types import CodeType
from typing import Any

from shardflow.model.values import Frame
from shardflow.sources import Sources


class Stacks:
    """A table of distinct stacks, each innermost frame first."""

    def __init__(self, sources: Sources, table: list[tuple[Frame, ...]]) -> None:
        self._sources, self._table = sources, table
        self._index: dict[tuple[Frame, ...], int] = {}
        self._frames: dict[tuple[int, int], Frame] = {}
        self._seen: dict[tuple[int, int | None], tuple[int, Any]] = {}

    def intern(self, stack: tuple[Frame, ...]) -> int:
        if stack not in self._index:
            self._index[stack] = len(self._table)
            self._table.append(stack)
        return self._index[stack]

    def of(self, traceback: Any, outer: int | None) -> int:
        """The stack of an equation inside the equation whose stack is `outer`.

        JAX cuts a traceback at the jit, loop or other trace that it was made in. Joining it to the caller's also
        means that a helper traced once shows the right caller at each of its call sites.
        """
        key = id(traceback), outer
        if key not in self._seen:
            own = self._user_frames(traceback) if traceback is not None else ()
            around = () if outer is None else self._table[outer]
            already_joined = around and own[-len(around) :] == around
            self._seen[key] = self.intern(own if already_joined else own + around), traceback  # keeps the id in use
        return self._seen[key][0]

    def _user_frames(self, traceback: Any) -> tuple[Frame, ...]:
        user_path = self._sources.user_path
        return tuple(
            self._frames.get((id(code), offset)) or self._frame(traceback, code, offset, path)
            for code, offset in zip(*traceback.raw_frames(), strict=True)
            if (path := user_path(code.co_filename))
        )

    def _frame(self, traceback: Any, code: CodeType, offset: int, path: str) -> Frame:
        line, column, end_line, end_column = traceback.code_addr2location(code, offset)
        frame = Frame(path, line, code.co_name, column, end_column if end_line == line else None)
        self._frames[id(code), offset] = frame
        return frame
