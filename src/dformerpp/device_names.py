"""Devices and precisions as users name them, for any runtime."""

from typing import Literal, get_args

from dformerpp.errors import InputError, unknown

Precision = Literal["fp32", "bf16", "fp16"]
DEVICE_KINDS = ("auto", "cuda", "mps", "cpu")


def parse_device(name: str) -> tuple[str, int]:
    """("cuda", 1) for `cuda:1`."""
    kind, _, index = name.partition(":")
    if kind not in DEVICE_KINDS or (index and (kind == "auto" or not index.isdecimal())):
        raise InputError(unknown("device", name, DEVICE_KINDS))
    return kind, int(index or 0)


def check_precision(precision: str, device_kind: str) -> None:
    if precision not in (known := ("auto", *get_args(Precision))):
        raise InputError(unknown("precision", precision, known))
    if precision == "fp16" and device_kind == "cpu":
        raise InputError("The precision fp16 is for GPUs. On a CPU, use bf16 or fp32.")
