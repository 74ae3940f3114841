"""Reading a few fields of a protobuf message, without its schema."""

from collections import defaultdict
from typing import Any


def read_fields(message: bytes) -> dict[int, list[Any]]:
    """The values of each field number: whole numbers, and bytes for everything else."""
    fields: dict[int, list[Any]] = defaultdict(list)
    position = 0

    def number() -> int:
        nonlocal position
        start = position
        while message[position] & 0x80:
            position += 1
        position += 1
        return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(message[start:position]))

    while position < len(message):
        field, wire_type = divmod(number(), 8)
        if wire_type == 0:
            fields[field].append(number())
            continue
        length = number() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        if position + length > len(message):
            raise EOFError("a message runs past the end")
        fields[field].append(message[position : position + length])
        position += length
    return fields
