"""The chips that a program can be analysed for."""

from __future__ import annotations

from dataclasses import dataclass

from shardflow.errors import ShardflowError, did_you_mean


@dataclass(frozen=True)
class Hardware:
    name: str
    platform: str
    """As `jax.default_backend()` gives it."""
    device_kind: str
    cores: int = 1
    """Of one JAX device."""

    @property
    def lowering_platform(self) -> str:
        return "cuda" if self.platform == "gpu" else self.platform


CHIPS = {
    chip.name: chip
    for chip in (
        Hardware("tpu-v4", "tpu", "TPU v4", cores=2),
        Hardware("tpu-v5e", "tpu", "TPU v5 lite"),
        Hardware("tpu-v5p", "tpu", "TPU v5", cores=2),
        Hardware("tpu-v6e", "tpu", "TPU v6 lite"),
        Hardware("tpu-7x", "tpu", "TPU7x"),
        Hardware("a100", "gpu", "NVIDIA A100-SXM4-80GB"),
        Hardware("h100", "gpu", "NVIDIA H100 80GB HBM3"),
        Hardware("b200", "gpu", "NVIDIA B200"),
    )
}


def as_hardware(given: object) -> Hardware:
    if isinstance(given, Hardware):
        return given
    name = "-".join(str(given).lower().replace("_", " ").split())
    if chip := CHIPS.get(name) or CHIPS.get(f"tpu-{name}"):
        return chip
    raise ShardflowError(f"There is no hardware {given!r}.{did_you_mean(name, CHIPS)} Choose from {', '.join(CHIPS)}.")
