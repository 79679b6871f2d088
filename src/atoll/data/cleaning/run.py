"""The cleaning of `atoll data`: the filter, overlap with the evaluation data, duplicates, and the output."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from atoll.config.data import SOURCE_NAME, DataConfig
from atoll.config.options import listed
from atoll.core.errors import UserError
from atoll.core.files import cache_dir, scratch_folder
from atoll.data.cleaning import removal
from atoll.data.cleaning.matching import NO_MATCH
from atoll.data.cleaning.outputs import Output, check_replaceable, plan_outputs, write_outputs, write_rows
from atoll.data.cleaning.rows import NUM_EXAMPLES, RowFilter, SpooledRows
from atoll.data.sources import local_path


@dataclass
class Cleaned:
    result: dict[str, Any] = field(default_factory=dict)
    """The keys `cleaning` and `overlap` of `atoll data --json`, where they apply."""
    warnings: list[str] = field(default_factory=list)
    changed_options: dict[str, Any] = field(default_factory=dict)
    """The options with which training reads the cleaned data."""


@contextmanager
def cleaned_data(config: DataConfig) -> Iterator[Cleaned]:
    """With `--model` and no output file, the cleaned data is in temporary files, which last until the block ends."""
    cleaned = Cleaned()
    with ExitStack() as stack:
        if config.cleans:
            try:
                _clean(config, stack.enter_context(scratch_folder(cache_dir("cleaning"))), cleaned)
            except OSError as error:
                path = error.filename or "the disk of --out, or of the cache (ATOLL_CACHE moves it)"
                raise UserError(f"Cannot clean the data: {error.strerror or error}: {path}") from None
        elif config.data and config.eval_data:
            _only_find_overlap(config, cleaned)
        yield cleaned


def _only_find_overlap(config: DataConfig, cleaned: Cleaned) -> None:
    """Whether the data is fit for training is for the dry run to say."""
    try:
        with closing(SpooledRows(listed(config.data), config.column_names(), "train")) as rows:
            rows.read()
            _find_overlap(config, rows, cleaned)
    except (UserError, OSError) as error:
        cleaned.warnings.append(f"The overlap with --eval-data is unknown. {error}")


def _clean(config: DataConfig, scratch: Path, cleaned: Cleaned) -> None:
    sources = listed(config.data)
    with closing(SpooledRows(sources, config.column_names(), "train")) as rows:
        out = config.output_file or str(scratch / f"{SOURCE_NAME}.jsonl")
        outputs = plan_outputs(out, sources, rows.parts, has_weights=bool(config.data_weights))
        check_replaceable(outputs, _input_files(config, rows))
        is_written = bool(config.output_file or config.model)
        rows.read(RowFilter(config.filter) if config.filter else None, keeps_fields=is_written)
        _require_rows(config, rows)

        is_kept, steps = _remove_rows(config, rows, cleaned)
        if not is_kept.any():
            raise UserError("Every row overlaps with --eval-data, so none is left to train on.")
        source_of_row = np.asarray(rows.source_of_row)
        kept = {output.path: np.flatnonzero(is_kept & np.isin(source_of_row, output.sources)) for output in outputs}
        for output in outputs:
            if not len(kept[output.path]):
                cleaned.warnings.append(f"No row of {sources[output.sources[0]]} is left, so it gets no file.")
        outputs = [output for output in outputs if len(kept[output.path])]
        if config.output_file:
            write_outputs(rows, kept, outputs)
            cleaned.warnings += _inside_input_warnings(sources, outputs)
            if config.push_to_hub:
                cleaned.warnings.append("--push-to-hub is for trained models, so the cleaned rows were not uploaded.")
        elif is_written:
            for output in outputs:
                write_rows(rows, kept[output.path], output)

        cleaned.changed_options = _options_to_read(config, outputs)
        files = [{"path": str(output.path), "rows": len(kept[output.path])} for output in outputs]
        cleaned.result["cleaning"] = {
            "rows_read": len(rows) + rows.num_filtered,
            "rows_kept": int(is_kept.sum()),
            "removed": steps,
            "files": files if config.output_file else [],
            "train_options": cleaned.changed_options if config.output_file else None,
            "notes": rows.notes.sentences(),
        }


def _require_rows(config: DataConfig, rows: SpooledRows) -> None:
    if len(rows):
        return
    if not rows.num_filtered:
        raise UserError(f"{', '.join(listed(config.data))} has no rows.")
    raise UserError(
        f"--filter {config.filter} keeps none of the {rows.num_filtered:,} rows. It must return True for those to keep."
    )


def _remove_rows(config: DataConfig, rows: SpooledRows, cleaned: Cleaned) -> tuple[np.ndarray, dict[str, Any]]:
    """Which rows are kept, and what each step has removed."""
    is_kept = np.ones(len(rows), bool)
    steps: dict[str, Any] = {}
    if config.filter:
        steps["filter"] = {"rows": rows.num_filtered, "examples": rows.filtered_examples}
    if config.eval_data:
        is_overlapping = _find_overlap(config, rows, cleaned)
        if config.drop_overlap:
            is_kept &= ~is_overlapping
            steps["overlap"] = {key: cleaned.result["overlap"][key] for key in ("rows", "examples")}
    if config.dedup:
        matches = removal.exact_duplicates(rows, is_kept)
        is_kept &= matches == NO_MATCH
        steps["exact"] = _describe_matches(rows, matches, rows)
    if config.dedup == "near":
        matches = removal.near_duplicates(rows, is_kept, config.similarity)
        is_kept &= matches == NO_MATCH
        steps["near"] = _describe_matches(rows, matches, rows)
    return is_kept, steps


def _find_overlap(config: DataConfig, rows: SpooledRows, cleaned: Cleaned) -> np.ndarray:
    with closing(SpooledRows(listed(config.eval_data), config.column_names(), "eval")) as eval_rows:
        eval_rows.read()
        matches = removal.overlap(rows, eval_rows, config.similarity)
        found = _describe_matches(rows, matches, eval_rows)
    cleaned.result["overlap"] = found
    if found["rows"] and not config.drop_overlap:
        cleaned.warnings.append(
            f"Training rows that are in --eval-data too: {found['rows']:,}. The evaluation will look better than it "
            "is. To remove them, add --drop-overlap --out FILE."
        )
    is_overlapping: np.ndarray = matches != NO_MATCH
    return is_overlapping


def _describe_matches(rows: SpooledRows, matches: np.ndarray, originals: SpooledRows) -> dict[str, Any]:
    indices = np.flatnonzero(matches != NO_MATCH)
    examples = [
        rows.describe(index) | {"matches": originals.describe(matches[index])} for index in indices[:NUM_EXAMPLES]
    ]
    return {"rows": len(indices), "examples": examples}


def _input_files(config: DataConfig, rows: SpooledRows) -> list[Path]:
    names = [part.name for part in rows.parts]
    if config.eval_data:
        with closing(SpooledRows(listed(config.eval_data), config.column_names(), "eval")) as eval_rows:
            names += [part.name for part in eval_rows.parts]
    paths = [local_path(name)[0] for name in names if name]
    # A slice of a folder's split is one part, which has the folder's name.
    return [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path])]


def _inside_input_warnings(sources: Sequence[str], outputs: Sequence[Output]) -> list[str]:
    folders = [path for path, _ in map(local_path, sources) if path.is_dir()]
    return [
        f"{output.path} is inside {folder}, so --data {folder} now reads its rows twice."
        for output in outputs
        for folder in folders
        if output.path.resolve().is_relative_to(folder.resolve())
    ]


def _options_to_read(config: DataConfig, outputs: Sequence[Output]) -> dict[str, Any]:
    sources = []
    for output in outputs:
        source = str(output.path)
        _, split = local_path(listed(config.data)[output.sources[0]])
        if split == "train" and len(outputs) > 1:
            source += "::train"  # The file has its source's name, which may be that of a test set.
        if output.columns != config.column_names():
            source += "::" + ",".join(f"{ours}={theirs}" for ours, theirs in output.columns.items())
        sources.append(source)
    options: dict[str, Any] = {"data": sources}
    if config.columns:
        options["columns"] = config.columns
    if config.data_weights:
        weights = [config.data_weights[output.sources[0]] for output in outputs]
        options["data_weights"] = weights if len(weights) > 1 else None
    return options
