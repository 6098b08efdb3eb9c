"""The errors that shardflow raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class ShardflowError(Exception):
    """The program or file could not be analysed. The message names the cause and the fix."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, with a leading space, or nothing when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean `{by_lower[nearest[0]]}`?" if nearest else ""
