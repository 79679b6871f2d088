"""`atoll eval`: the loss, and the metrics of greedy completions."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import msgspec
import numpy as np

from atoll.config import combinations
from atoll.config.serve import EngineConfig
from atoll.config.train import EvalConfig
from atoll.core.device import pick_device, release_memory
from atoll.core.progress import ProgressDisplay
from atoll.data.prepare import BUILTIN_EVAL
from atoll.evaluation.decoding import GreedyDecoder, engine_options
from atoll.scoring.intervals import interval_of_value
from atoll.scoring.metrics import Metric, check_prompts, default_max_tokens, open_own_metrics
from atoll.scoring.prompts import EvalPrompts
from atoll.scoring.responses import Response
from atoll.scoring.scores import note_on_cut, scored_completions
from atoll.serving.replica import ReplicaPosition, ServingReplica, under_memory_limit
from atoll.serving.served_folder import served_folder
from atoll.training import evaluate as loss_evaluation
from atoll.training.job import DEFAULT_MODEL
from atoll.training.job.metric_prompts import read_prompts

_MODEL_OPTIONS = ("base", "quantize", "calibrate", "calibrate_tokens", "quantize_size")


def evaluate(config: EvalConfig) -> dict[str, Any]:
    """What `atoll eval --json` prints."""
    combinations.check(combinations.METRICS, config)
    if not config.metric:
        return loss_evaluation.evaluate(config) | {"metrics": {}}
    metrics = open_own_metrics(config.metric)
    prompts = _read_prompts(config, metrics)
    result = loss_evaluation.evaluate(config)
    release_memory()
    max_tokens = config.metric_tokens or default_max_tokens(metrics, prompts.prompts)
    responses = _generate(config, prompts, max_tokens)

    pairs = list(zip(responses, prompts.prompts, strict=True))
    statistics = {
        metric.name: np.array([metric.statistics(response.text, prompt) for response, prompt in pairs])
        for metric in metrics
    }
    intervals = {metric.name: interval_of_value(metric, statistics[metric.name]) for metric in metrics}
    cut_share = sum(response.is_cut for response in responses) / len(responses)
    return result | {
        "notes": [*result["notes"], *prompts.notes, *note_on_cut(cut_share, max_tokens)],
        "metrics": {metric.name: metric.value(statistics[metric.name].sum(0)) for metric in metrics},
        "metric_intervals": {name: list(interval) for name, interval in intervals.items() if interval},
        "completions": msgspec.to_builtins(scored_completions(prompts.prompts, responses, metrics, statistics)),
    }


def _read_prompts(config: EvalConfig, metrics: Sequence[Metric]) -> EvalPrompts:
    """Whatever is wrong with them is said before the model is loaded."""
    inputs, corpus = loss_evaluation.read_data(config)
    prompts = read_prompts(inputs, config.data or BUILTIN_EVAL, corpus, range(len(corpus)), config.metric or ())
    check_prompts(metrics, prompts.prompts)
    return prompts


def _generate(config: EvalConfig, prompts: EvalPrompts, max_tokens: int) -> list[Response]:
    options = engine_options(config, pick_device(config.device), prompts.context(max_tokens))
    options |= {name: getattr(config, name) for name in _MODEL_OPTIONS}
    engine_config = EngineConfig(model=config.model or DEFAULT_MODEL, **options)
    count = len(prompts.prompts)
    with closing(ProgressDisplay()) as display, under_memory_limit(engine_config, display.say):
        decoder = GreedyDecoder(engine_config, served_folder(engine_config, display.say), max_tokens)
        replica = ServingReplica(engine_config, decoder.model_info, ReplicaPosition(), False, display.say)
        engine = decoder.open_engine(replica, count)
        return decoder.decode(engine, prompts.prompts, lambda done: display.show("completion", done, count, ""))
