"""Checks that run before torch and transformers are imported, so that a mistake is reported at once.

The verb repeats each of them later, so leaving one out is harmless, and none may refuse what the verb accepts. The
command line checks before it imports torch, and then calls the Python function; the cache spares that a second check.
"""

from functools import lru_cache

from atoll.config.data import DataConfig
from atoll.config.layout import is_auto
from atoll.config.metrics import BUILT_IN_METRICS, is_remote
from atoll.config.options import column_names
from atoll.config.rl import RlConfig
from atoll.config.serve import GenerateConfig
from atoll.config.sweep import checked_variants
from atoll.config.train import EvalConfig, TrainConfig
from atoll.core.user_functions import parse_function
from atoll.data import preview
from atoll.training.executors.sharded.flags import check_options
from atoll.training.executors.sharded.rank_info import rank_from_environment, with_launched_layout


@lru_cache(maxsize=1)
def check_training(config: TrainConfig) -> None:
    rank_info = None if config.join else rank_from_environment()
    if config.join or (rank_info and rank_info.rank):
        return  # The options and the data come from the run, or from the island's first rank.
    checked_variants(config)
    _check_metric_files(config)
    if not is_auto(config.layout):
        check_options(with_launched_layout(config))
    preview.check_samples(config.data, config.column_names(), "train")
    preview.check_samples(config.eval_data, config.column_names(), "eval")


def _check_metric_files(config: EvalConfig) -> None:
    for spec in config.metric or ():
        if spec not in BUILT_IN_METRICS and not is_remote(spec):
            parse_function(spec, "--metric")


def check_data(config: DataConfig) -> None:
    """Cleaning reports a mistake in the data as soon, and its filter may remove rows that training would refuse."""
    if not config.cleans:
        check_training(config.for_training())


def check_evaluation(config: EvalConfig) -> None:
    _check_metric_files(config)
    preview.check_samples(config.data, config.column_names(), "eval")


@lru_cache(maxsize=1)
def check_rl(config: RlConfig) -> None:
    rank_info = None if config.join else rank_from_environment()
    if config.join or (rank_info and rank_info.rank):
        return  # Only a trainer's first rank reads the data.
    preview.check_rl_prompts(config.data, config.column_names(), "train")
    preview.check_rl_prompts(config.eval_data, config.column_names(), "eval")


@lru_cache(maxsize=1)
def check_generation(config: GenerateConfig) -> None:
    preview.check_prompts(config.prompts, column_names(config.columns), config.chat)
