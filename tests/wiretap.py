"""What a wiretap on atoll's connections must not see."""

import asyncio
import itertools
import struct
import zlib
from weakref import WeakKeyDictionary

import msgspec
from safetensors.torch import load_file

TOKEN = "a secret for tests"
NAME = "the-joiners-own-name"
PRIVATE_TEXT = "a private sentence"


def assert_unreadable(recordings, model=None, token_ids=()):
    words = [TOKEN, NAME, PRIVATE_TEXT, "float32", "hidden_size", "config.json", "failure_timeout"]
    known = [word.encode() for word in words]
    if token_ids:
        known += [struct.pack(f"<{len(token_ids)}{width}", *token_ids) for width in "Hiq"]
        known.append(msgspec.msgpack.encode(token_ids)[3:])
    weights = load_file(model / "model.safetensors").values() if model else []
    known += [weight.numpy().tobytes()[:32] for weight in weights if weight.dim() == 2]
    recordings = [bytes(recording) for recording in recordings if recording]
    assert sum(map(len, recordings)) > max(sum(weight.nbytes for weight in weights), 10_000)
    for recording in recordings:
        assert [text for text in known if text in recording] == []
        body = application_data(recording)
        # Tensors and token ids that were merely encoded would compress.
        assert len(zlib.compress(body)) >= len(body)


def application_data(recording):
    """The bodies of the encrypted records. It fails if there is anything but TLS, or a second unencrypted message."""
    kinds = []
    body = bytearray()
    start = 0
    while start + 5 <= len(recording):
        kind, major_version, size = struct.unpack_from("!BBxH", recording, start)
        assert major_version == 3
        kinds.append(kind)
        if kind == 23:
            body += recording[start + 5 : start + 5 + size]
        start += 5 + size
    hello, change_cipher_spec, encrypted = 22, 20, 23
    assert kinds[0] == hello and set(kinds[1:]) <= {change_cipher_spec, encrypted}
    return bytes(body)


def tap_relay(folder):
    """For a relay's process: write all that it receives to the folder, with a file for each connection."""
    receive = asyncio.SelectorEventLoop.sock_recv
    numbers = itertools.count()
    paths = WeakKeyDictionary()

    async def recording(loop, sock, size):
        data = await receive(loop, sock, size)
        if sock not in paths:
            paths[sock] = folder / str(next(numbers))
        with paths[sock].open("ab") as file:
            file.write(data)
        return data

    folder.mkdir()
    asyncio.SelectorEventLoop.sock_recv = recording
