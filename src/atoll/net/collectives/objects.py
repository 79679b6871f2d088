"""All-gather for plain data. Unlike torch's `all_gather_object`, it sends MessagePack and never pickles."""

from typing import Any, TypeVar

import msgspec
import torch

from atoll.core.errors import ProtocolError
from atoll.net.collectives.link import Link

T = TypeVar("T")

_MAX_BYTES = 256 << 20


def all_gather_objects(link: Link, value: T, kind: Any) -> list[T]:
    """Every member's value, by rank, checked against the type `kind`. It waits for all members."""
    data = torch.frombuffer(bytearray(msgspec.msgpack.encode(value)), dtype=torch.uint8)
    sizes = [int(size) for size in link.all_gather(torch.tensor([len(data)])).wait()]
    if not 0 < min(sizes) <= max(sizes) <= _MAX_BYTES:
        raise ProtocolError(f"An island announced {max(sizes)} bytes; the limit is {_MAX_BYTES}.")
    parts = link.all_gather(torch.nn.functional.pad(data, (0, max(sizes) - len(data)))).wait()
    try:
        return [
            msgspec.msgpack.decode(part[:size].numpy().data, type=kind) for part, size in zip(parts, sizes, strict=True)
        ]
    except (msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(f"An island sent a damaged account of its state: {error}") from None
