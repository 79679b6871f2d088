"""`atoll generate`: a file of prompts through the engine."""

import hashlib
import os
import queue
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from atoll.core.errors import AtollError, UserError
from atoll.core.files import remembered_sha256
from atoll.core.progress import Display
from atoll.core.records import Notes
from atoll.core.seeds import derive
from atoll.models import hub, source
from atoll.serving import resume
from atoll.serving.config import GenerateConfig
from atoll.serving.kinetics import Shape, answer_cost
from atoll.serving.language import Language, TooLong
from atoll.serving.messages import Sampling, Update
from atoll.serving.prompts import Prompt, read_prompts
from atoll.serving.results import FORMAT, Output, Results, open_results
from atoll.serving.router import Ask
from atoll.serving.schedule.prefixes import prefix_groups
from atoll.serving.service import Service
from atoll.serving.text import Delta, Writer

_USUAL_MAX_TOKENS = 256


def run(config: GenerateConfig) -> dict[str, Any]:
    if not config.prompts:
        raise UserError("Give --prompts: a file whose rows have `prompt` or `messages`.")
    if config.out:
        _check_apart(config.prompts, config.out)
    with closing(Display()) as display:
        service = Service(resume.at_earlier_commit(config), display.say)
        service.language.set_date(resume.template_date(config.out, service.language))
        notes = Notes()
        prompts = read_prompts(config.prompts, service.language, config.chat, notes)
        key_of = _key_function(config, service)
        prompts = resume.recover_date(config.out, service.language, prompts, key_of)
        _check_lengths(prompts, service.language.context)
        for sentence in notes.sentences():
            display.say(sentence)
        samplings = [_sampling(config, service.language, prompt, index) for index, prompt in enumerate(prompts)]
        keys = [key_of(index, prompt) for index, prompt in enumerate(prompts)]
        with open_results(config.out, keys) as results:
            if results.outputs:
                display.say(f"{config.out} already has {len(results.outputs):,} of the {len(prompts):,} answers.")
            job = _Job(config, service, prompts, samplings, keys, results, display)
            figures = service.run(job.run) if len(results.outputs) < len(prompts) else job.figures(0.0)
    shown = ("text", "token_ids", "finish_reason")
    outputs = [{name: getattr(output, name) for name in shown} for output in results.in_order()]
    return {"outputs": outputs, "out": config.out, **figures}


def grouped(prompts: dict[int, list[int]]) -> list[int]:
    """BatchLLM's order. Groups with little to prefill go first, so their answers share passes with later prompts."""
    indices, rows = list(prompts), list(prompts.values())
    groups = prefix_groups(rows)
    groups.sort(
        key=lambda group: (sum(len(rows[member]) for member in group.members) - group.saving) / len(group.members)
    )
    return [indices[member] for group in groups for member in group.members]


def _check_lengths(prompts: list[Prompt], context: int) -> None:
    for prompt in prompts:
        if len(prompt.ids) >= context:
            raise UserError(f"{prompt.place}: {TooLong(len(prompt.ids), context)}")


def _sampling(config: GenerateConfig, language: Language, prompt: Prompt, index: int) -> Sampling:
    stop_ids = [] if config.ignore_eos else language.chat_stop_ids if prompt.is_chat else language.stop_ids
    settings: dict[str, Any] = (
        language.defaults
        | {"temperature": config.temperature or 0.0}
        | ({"top_p": config.top_p} if config.top_p else {})
    )
    most = min(config.max_tokens or _USUAL_MAX_TOKENS, language.context - len(prompt.ids))
    return Sampling(most, seed=derive(config.seed, index), stop_ids=stop_ids, **settings)


def _key_function(config: GenerateConfig, service: Service) -> Callable[[int, Prompt], str]:
    """From a prompt and its index to its answer's key. Keys are stored, so what goes into them must stay as it is."""
    if not config.out:
        return lambda index, prompt: ""
    folder = service.language.folder
    model = [remembered_sha256(path) for path in [folder / "config.json", *source.weight_files(folder)]]
    shared = [model, service.leader.replica.dtype_name, config.seed, config.quantize, config.top_pages, config.stop]
    saved = service.language.saved_defaults  # In a key, 20 and 20.0 differ.
    top_p = config.top_p or saved.get("top_p", 1.0)
    top_k = saved.get("top_k", 0)
    repetition_penalty = saved.get("repetition_penalty", 1.0)

    def key_of(index: int, prompt: Prompt) -> str:
        s = _sampling(config, service.language, prompt, index)
        own = [prompt.ids, s.max_tokens, s.temperature, top_p, top_k, repetition_penalty, s.stop_ids]
        return hashlib.sha256(msgspec.json.encode([shared, own])).hexdigest()[:16]

    return key_of


def _check_apart(prompts: str, out: str) -> None:
    source, target = (Path(os.path.expanduser(name)).resolve() for name in (prompts, out))  # noqa: PTH111
    if any(path == source or path.match(str(source)) for path in (target, *target.parents)):
        raise UserError(f"--out {out} would be read as prompts. Give another --out.")


class _Job:
    def __init__(
        self,
        config: GenerateConfig,
        service: Service,
        prompts: list[Prompt],
        samplings: list[Sampling],
        keys: list[str],
        results: Results,
        display: Display,
    ) -> None:
        self._config, self._service, self._results, self._display = config, service, results, display
        self._prompts, self._samplings, self._keys = prompts, samplings, keys
        self._ended: queue.SimpleQueue[tuple[int, Delta]] = queue.SimpleQueue()
        self._commit = hub.commit_of(config.model or "", service.language.folder)
        self._counts: Counter[str] = Counter()
        self._lengths: list[tuple[int, int]] = []

    def run(self) -> dict[str, Any]:
        config, router, outputs = self._config, self._service.router, self._results.outputs
        self._service.wait_until_ready()
        began = time.perf_counter()
        _check_lengths(self._prompts, router.context)
        left = {index: prompt.ids for index, prompt in enumerate(self._prompts) if index not in outputs}
        order, num_sent = grouped(left) if config.group else list(left), 0
        while len(outputs) < len(self._prompts):
            # More than run at once, so that no replica waits for this thread.
            more = order[num_sent : len(self._lengths) + 2 * config.max_running * max(len(router.members), 1)]
            num_sent += len(router.submit([self._ask(index) for index in more])) if more else 0
            self._keep(*self._ended.get())
            rate = self._counts["generated_tokens"] / (time.perf_counter() - began)
            self._display.show("answer", len(outputs), len(self._prompts), f"{rate:,.0f} tokens/s")
        return self.figures(time.perf_counter() - began)

    def figures(self, seconds: float) -> dict[str, Any]:
        """Of the answers that this run has added."""
        counts = self._service.router.counts + self._counts
        names = [f"{kind}_tokens" for kind in ("generated", "prompt", "cached", "computed", "guessed")]
        names += ["kept_guesses", "passes", "preemptions"]
        return {"seconds": seconds, **{name: counts[name] for name in names}, "cost": self._cost()}

    def _cost(self) -> dict[str, float] | None:
        replica, config = self._service.leader.replica, self._service.language.model_config
        if not (replica.stage and replica.division and replica.division.is_whole):
            return None
        cache, parameters = (
            replica.stage.cache,
            source.empty_model(config, self._config.trust_remote_code).num_parameters(),
        )
        shape = Shape.of(config.get_text_config(), parameters, cache.page_bytes, cache.dtype.itemsize)
        costs = [answer_cost(shape, *lengths, self._config.top_pages) for lengths in self._lengths]
        return {"flops": sum(flops for flops, _ in costs), "cache_bytes": sum(size for _, size in costs)}

    def _ask(self, index: int) -> Ask:
        prompt, sampling = self._prompts[index], self._samplings[index]
        before = [] if prompt.is_chat else prompt.ids
        writer = Writer(self._service.language.decode, before, self._config.stop, sampling.stop_ids)
        return Ask(prompt.ids, sampling, partial(self._hear, index, writer, Delta()))

    def _hear(self, index: int, writer: Writer, whole: Delta, update: Update) -> bool:
        self._counts["cached_tokens"] += update.cached_tokens
        self._counts["generated_tokens"] += len((delta := writer.take(update)).tokens)
        whole.add(delta)
        if whole.finish:
            self._ended.put((index, whole))
        return not whole.finish

    def _keep(self, index: int, whole: Delta) -> None:
        prompt = self._prompts[index]
        if whole.error:
            raise AtollError(f"{prompt.place}: {whole.error}" + " The same command resumes." * bool(self._config.out))
        output = Output(
            format=FORMAT,
            index=index,
            text=whole.text,
            token_ids=whole.tokens,
            finish_reason=whole.finish or "",
            key=self._keys[index],
            model=self._config.model if self._commit else None,
            commit=self._commit,
            template_date=self._service.language.today,
        )
        self._results.add(output)
        self._counts["prompt_tokens"] += len(prompt.ids)
        self._lengths.append((len(prompt.ids), len(whole.tokens)))
