"""Data sets on the Hugging Face hub, streamed."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from atoll.core.errors import UserError
from atoll.core.records import Record
from atoll.data.readers.arrow_rows import mark_written_nulls
from atoll.data.readers.decoder import Decoder, DecodeRequest, memory_allowed
from atoll.data.splits import SPLIT_PATTERN, read_slices

HUB_NAME = re.compile(
    rf"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]*)(?::(?P<split>{SPLIT_PATTERN}))?)?", re.ASCII
)
_TIMEOUT_S = 10
_MAX_EXPANSION = 128
"""Memory for each byte of the largest file. `datasets` decodes a whole row group or JSON array at once."""


class HubDataset(NamedTuple):
    name: str
    config: str | None
    split: str
    commit: str


def find_on_hub(source: str) -> HubDataset:
    """Pin `owner/name[:config][:split]` to its newest commit, which then stands for its content."""
    import huggingface_hub

    parts = HUB_NAME.fullmatch(source)
    assert parts
    try:
        commit = huggingface_hub.dataset_info(parts["name"], timeout=_TIMEOUT_S).sha
    except Exception as error:  # The HTTP library's own errors pass through, and which library that is varies.
        raise UserError(
            f"There is no file or folder {source!r}, and the hub gave no data set of that name "
            f"({_short_message(error)}). Check the spelling. For a private data set, log in with `hf auth login`."
        ) from None
    return HubDataset(parts["name"], parts["config"] or None, parts["split"] or "train", str(commit))


def read_hub(hub: HubDataset, as_v1: bool = False) -> Iterator[Record]:
    """`as_v1` reads as version 1 of the rules did, which kept no null in an object."""
    import huggingface_hub

    try:
        files = huggingface_hub.dataset_info(hub.name, revision=hub.commit, files_metadata=True).siblings
    except Exception as error:
        raise UserError(f"The files of the data set {hub.name} cannot be listed ({_short_message(error)}).") from None
    largest_bytes = max((file.size or 0 for file in files or ()), default=0)
    memory_bytes = memory_allowed(largest_bytes, _MAX_EXPANSION)
    yield from Decoder().records(DecodeRequest(hub.name, "datasets", partial(_decode, hub, as_v1), memory_bytes))


def _decode(hub: HubDataset, as_v1: bool) -> Iterator[Record]:
    """Runs in the decoder's process."""
    import datasets

    def load(split: str) -> Any:
        return datasets.load_dataset(hub.name, hub.config, split=split, revision=hub.commit, streaming=True)

    def read_split(split: str) -> Iterator[Record]:
        for number, fields in enumerate(load(split), start=1):
            if not as_v1:
                mark_written_nulls(fields, argument_types=[])
            yield Record(f"{hub.name}, row {number}", fields)

    def count_rows(split: str) -> int:
        rows = load(split)
        listed = (rows.info.splits or {}).get(split)
        return int(listed.num_examples) if listed and listed.num_examples else sum(1 for _ in rows)

    try:
        yield from read_slices(hub.split, read_split, count_rows)
    except (MemoryError, UserError):
        raise
    except Exception as error:  # `datasets` has no base class for its failures.
        if "out of memory" in str(error):  # From pandas, which parses CSV.
            raise MemoryError from None
        raise UserError(
            f"The data set {hub.name} cannot be read ({_short_message(error)}). "
            f"To choose a config and a split, write {hub.name}:CONFIG:SPLIT or {hub.name}::SPLIT."
        ) from None


def _short_message(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
