"""A model folder with partial weight files, as a machine of a pool has: which stored tensors a parameter needs."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from atoll.net.files.partial import PartialFile, current_path
from atoll.net.files.pieces import tensor_ranges


def missing_tensors(files: Iterable[Path]) -> set[str]:
    """The stored names of the tensors that these weight files hold only in part or not at all."""
    missing = set()
    for path in files:
        partial = PartialFile.open(path)
        if partial:
            ranges = tensor_ranges(current_path(partial.path))
            missing |= {name for name, span in ranges.items() if partial.missing([span])}
    return missing


def stored_sources(empty: Any, stored_names: Iterable[str]) -> dict[str, set[str]]:
    """For each name in the model's `state_dict`, the stored tensors that transformers makes it from.

    It renames some, joins others, such as a layer's experts, and splits a few. Tied weights have the same sources.
    A name whose sources cannot be told is left out.
    """
    state = empty.state_dict(keep_vars=True)
    conversions = get_model_conversion_mapping(empty)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    targets_of = {pattern: each.target_patterns for each in converters for pattern in each.source_patterns}
    by_tensor = defaultdict(set)
    for stored_name in stored_names:
        name, pattern = rename_source_key(stored_name, renamings, converters, empty.base_model_prefix, state)
        if name not in state:
            name = stored_name
            pattern = None
        names = [name.replace(targets_of[pattern][0], target) for target in targets_of[pattern]] if pattern else [name]
        for each in filter(state.__contains__, names):
            by_tensor[id(state[each])].add(stored_name)
    return {name: by_tensor[id(tensor)] for name, tensor in state.items() if id(tensor) in by_tensor}
