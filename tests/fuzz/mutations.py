"""A seeded mutator for the quick fuzz tests, which need no atheris. benchmarks/fuzz.py runs the same targets longer."""

import random
import re

# Lengths and counts at the edges of their types, and the syntax of the text formats.
_EDGES = [b"\0", b"\x7f", b"\x80", b"\xff", b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0" * 8, b"\xff" * 8]
_SYNTAX = [b'"', b",", b":", b"\n", b"\t", b"\\", b"[", b"]", b"{", b"}", b"[" * 2000, b"\xef\xbb\xbf", b"\\ud800"]
_VALUES = [b"null", b"true", b"0", b"-1", b"1.5", b"1e999", b"NaN", b"9" * 30, b'""', b"[]", b"{}", b"[[]]", b"[null]"]
_JSON_SCALAR = re.compile(rb'"[^"]*"|-?\d+(?:\.\d+)?|true|false|null')


def mutations(seeds, count, seed=0):
    """Yields `count` inputs. Each is one of `seeds` with one to three changes."""
    rng = random.Random(seed)
    for number in range(count):
        data = seeds[number % len(seeds)]
        for _ in range(rng.choice([1, 1, 2, 3])):
            data = mutate(data, rng.choice(seeds), rng)
        yield data


def mutate(data, other, rng):
    """`data` with one random change, which may copy a piece of `other`."""
    start = rng.randrange(len(data) + 1)
    end = min(len(data), start + rng.choice([1, 1, 2, 4, 8, 64]))
    match rng.choice(["flip", "edge", "insert", "value", "value", "delete", "repeat", "splice", "truncate"]):
        case "flip":
            new = bytes(byte ^ (1 << rng.randrange(8)) for byte in data[start:end])
        case "edge":
            new = rng.choice(_EDGES)
            end = start + len(new)
        case "insert":
            new = rng.choice(_SYNTAX)
            end = start
        case "value":
            new = rng.choice(_VALUES)
            if scalar := _JSON_SCALAR.search(data, start):
                start, end = scalar.span()
        case "delete":
            new = b""
        case "repeat":
            new = data[start:end] * rng.choice([2, 3, 100])
        case "splice":
            offset = rng.randrange(len(other) + 1)
            new = other[offset : offset + rng.choice([4, 16, 256])]
        case "truncate":
            return data[:start]
    return data[:start] + new + data[end:]


def check_target(target, count, seed=0):
    """Runs a target module on its seeds and on `count` mutations of them. A failure names its input."""
    seeds = target.seeds()
    for data in [*seeds, *mutations(seeds, count, seed)]:
        try:
            target.run(data)
        except Exception as error:
            error.add_note(f"The input has {len(data)} bytes: {data[:2000]!r}")
            raise
