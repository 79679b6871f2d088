"""The options of `data`."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config.options import STRICT, Text, make
from atoll.config.scopes import option_names
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError

SOURCE_NAME = "{name}"
"""In `--out`, it stands for the name of each source."""
_FILE_SUFFIXES = (
    *(".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".xlsx", ".xls", ".parquet", ".pq", ".arrow", ".txt"),
    *(".gz", ".bz2", ".xz", ".zst", ".zstd"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CleaningOptions:
    title: ClassVar[str] = "Cleaning"

    dedup: Literal["exact", "near"] | None = None
    """Remove duplicate rows, and keep the first of each. near also removes edited copies."""
    similarity: Annotated[float, Field(ge=0.3, le=1)] = 0.7
    """Jaccard similarity of character n-grams from which rows are near duplicates, or overlap with --eval-data."""
    filter: Text | None = None
    """FILE.py:FUNCTION, which takes a row as a dict and returns whether to keep it."""
    drop_overlap: bool = False
    """Remove the training rows that are in --eval-data too. Without it, they are only reported."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class DataConfig(CleaningOptions, TrainConfig):
    """The options of `atoll data`: those of the training run that it describes, and those of cleaning."""

    out: Text | None = None
    """File for the cleaned rows: .jsonl, .json, .csv, .tsv, .xlsx or .parquet. With {name} in it, each source gets a
    file. Without cleaning it may be the run's folder, whose disk is then checked."""

    @model_validator(mode="after")
    def _check_cleaning(self) -> "DataConfig":
        if self.cleans and not self.data:
            raise UserError("There is nothing to clean. Give --data.")
        if self.drop_overlap and not self.eval_data:
            raise UserError("--drop-overlap removes the rows that are in --eval-data too. Give --eval-data.")
        if self.cleans and self.out and not self.output_file:
            raise UserError(f"--out {self.out} is not a data file's name. For the cleaned rows, give one like a.jsonl.")
        return self

    @property
    def output_file(self) -> str | None:
        """None if `out` is a run's folder, as it is when `data` gets the options of `train`."""
        return self.out if self.out and self.out.lower().endswith(_FILE_SUFFIXES) else None

    @property
    def cleans(self) -> bool:
        return bool(self.dedup or self.filter or self.drop_overlap or self.output_file)

    def for_training(self, **changes: Any) -> TrainConfig:
        options = {name: getattr(self, name) for name in option_names(TrainConfig)}
        if self.output_file:
            options["out"] = None
        return make(TrainConfig, options | changes)
