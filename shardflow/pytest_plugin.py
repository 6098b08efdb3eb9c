"""Adds `--update-shardflow-snapshots` to pytest. It imports nothing else, since every pytest run loads it."""

from __future__ import annotations

import os
from typing import Any

UPDATE_VARIABLE = "SHARDFLOW_UPDATE_SNAPSHOTS"


def pytest_addoption(parser: Any) -> None:
    parser.addoption(
        "--update-shardflow-snapshots", action="store_true", help="write the golden files of assert_matches_snapshot"
    )


def pytest_configure(config: Any) -> None:
    if config.getoption("--update-shardflow-snapshots") and not os.environ.get(UPDATE_VARIABLE):
        os.environ[UPDATE_VARIABLE] = "1"
        config.add_cleanup(lambda: os.environ.pop(UPDATE_VARIABLE, None))
