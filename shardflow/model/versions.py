"""Opening a file that has a format number."""

from __future__ import annotations

from typing import Any, TypeVar

from shardflow.errors import ShardflowError
from shardflow.model import codec

T = TypeVar("T")


def opened(kind: type[T], data: dict[str, Any], path: object, *, newest: int, remedy: str) -> T:
    """`data` as a `kind`, unless it is damaged or a later shardflow wrote it."""
    if data["format"] > newest:
        raise ShardflowError(
            f"{path} has format {data['format']}, which is newer than the format {newest} that this shardflow reads. "
            "Upgrade shardflow."
        )
    try:
        return codec.decode(kind, data)
    except codec.DecodeError as error:
        raise ShardflowError(f"{path} is damaged: {error}. {remedy}") from None
