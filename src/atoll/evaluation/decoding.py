"""Runs prompts through an engine on the calling thread, with greedy decoding."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from atoll.chat.replies.grammar import ReplyRules
from atoll.config.serve import EngineConfig
from atoll.config.train import EvalConfig
from atoll.core.errors import AtollError
from atoll.scoring.prompts import EvalPrompt
from atoll.scoring.responses import Response, make_response
from atoll.serving.engine import Engine
from atoll.serving.kv_cache.block_pool import blocks_for
from atoll.serving.messages import EngineReport, Request, SamplingParams
from atoll.serving.model_info import ModelInfo
from atoll.serving.replica import ServingReplica
from atoll.training.memory.generation import BATCH_TOKENS_UNDER_LIMIT, MAX_RUNNING_UNDER_LIMIT

_MAX_RUNNING_ON_CPU = 64
_MAX_RUNNING_ON_ACCELERATOR = 256


def engine_options(config: EvalConfig, device: torch.device, context: int) -> dict[str, Any]:
    """Those that follow from a verb's own, but for the model."""
    names = ("device", "dtype", "kernels", "threads", "memory", "seed", "chat_template", "trust_remote_code")
    options = {name: getattr(config, name) for name in names} | {"context": context}
    if config.memory:
        return options | {"max_running": MAX_RUNNING_UNDER_LIMIT, "batch_tokens": BATCH_TOKENS_UNDER_LIMIT}
    return options | {"max_running": _MAX_RUNNING_ON_CPU if device.type == "cpu" else _MAX_RUNNING_ON_ACCELERATOR}


class GreedyDecoder:
    def __init__(self, config: EngineConfig, folder: Path, max_tokens: int) -> None:
        self._config = config
        self._max_tokens = max_tokens
        self.model_info = ModelInfo(config, folder)

    def open_engine(self, replica: ServingReplica, num_prompts: int, keeps_base_weights: bool = False) -> Engine:
        """Loads the model, with no larger a KV cache than so many prompts can fill."""
        replica.load()
        usable_blocks = min(num_prompts, self._config.max_running) * blocks_for(self.model_info.context)
        return replica.engine(replica.num_kv_blocks([usable_blocks], keeps_base_weights))

    def decode(self, engine: Engine, prompts: Sequence[EvalPrompt], on_pass: Callable[[int], None]) -> list[Response]:
        """`on_pass` is told after each forward pass how many completions have ended. It may raise."""
        generated: list[list[int]] = [[] for _ in prompts]
        finishes: dict[int, str] = {}

        def on_report(report: EngineReport) -> None:
            for update in report.updates:
                if update.finish == "error":
                    raise AtollError(f"--metric cannot generate a completion. {update.error}")
                generated[update.id] += update.tokens
                if update.finish:
                    finishes[update.id] = update.finish
            on_pass(len(finishes))

        # In this order, prompts with one prefix run together and share its KV cache.
        for index in sorted(range(len(prompts)), key=lambda index: prompts[index].ids):
            sampling = SamplingParams(self._max_tokens, stop_ids=self._stop_ids(prompts[index]))
            engine.send(Request(index, prompts[index].ids, sampling))
        engine.run(on_report, lambda: len(finishes) == len(prompts))
        return [self._parse(prompt, generated[index], finishes[index]) for index, prompt in enumerate(prompts)]

    def _stop_ids(self, prompt: EvalPrompt) -> list[int]:
        return self.model_info.chat_stop_ids if prompt.is_chat else self.model_info.stop_ids

    def _parse(self, prompt: EvalPrompt, ids: list[int], finish: str) -> Response:
        is_cut = finish == "length"
        if ids and ids[-1] in self._stop_ids(prompt):
            ids = ids[:-1]
        if not prompt.is_chat:
            return make_response(self.model_info.decode(ids), "", [], is_cut)
        replies = self.model_info.replies
        tools = prompt.tools if prompt.tools and replies.parses_calls else []
        text = replies.decoder(with_calls=bool(tools))(ids)
        reply = replies.parser(prompt.ids, ReplyRules(tools)).parse(text, finish)
        return make_response(reply.content, reply.reasoning, reply.tool_calls, is_cut)
