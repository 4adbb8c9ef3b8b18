"""Reads an offline W&B run's file, to learn what outlived a kill. W&B has no reader that works without a server."""

import json
import struct
from pathlib import Path
from typing import Any

# LevelDB's log format: a record is cut into chunks, none of which crosses the end of a block.
FILE_HEADER, BLOCK, CHUNK_HEADER = 7, 32768, struct.Struct("<IHB")
ENDS_RECORD = (1, 4)


def whole_records(content: bytes) -> list[bytes]:
    found, pending, position = [], b"", FILE_HEADER
    while position + CHUNK_HEADER.size <= len(content):
        _, length, kind = CHUNK_HEADER.unpack_from(content, position)
        position += CHUNK_HEADER.size + length
        pending += content[position - length : position]
        if kind in ENDS_RECORD and position <= len(content):
            found.append(pending)
            pending = b""
        if (padding := -position % BLOCK) < CHUNK_HEADER.size:
            position += padding
    return found


def last_row(path: Path) -> dict[str, Any]:
    """The values logged last; empty if there are none."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record

    for content in reversed(whole_records(path.read_bytes())):
        try:
            items = Record.FromString(content).history.item
        except DecodeError:  # a machine that lost power can leave anything at the end
            continue
        if items:
            return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
    return {}
