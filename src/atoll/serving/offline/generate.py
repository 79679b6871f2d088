"""`atoll generate`: runs a file of prompts through the engine, and writes each completion as it ends."""

import os
import queue
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from atoll.chat.replies.grammar import ReplyRules, check_tools
from atoll.chat.replies.reply import Reply
from atoll.config.options import column_names
from atoll.config.serve import GenerateConfig
from atoll.core.errors import AtollError, UserError
from atoll.core.progress import ProgressDisplay
from atoll.core.records import ReadNotes
from atoll.core.seeds import derive
from atoll.data.schemas import ColumnMapping
from atoll.models.loading import hub, source
from atoll.net import address as addresses
from atoll.net.rendezvous import Presence
from atoll.net.transport.token import listener_token
from atoll.serving.detokenizer import TextDelta, TextStream, TextStreamFactory
from atoll.serving.generation_config import GenerationDefaults, read_generation_config
from atoll.serving.messages import RequestUpdate, SamplingParams
from atoll.serving.model_info import ModelInfo, PromptTooLong
from atoll.serving.offline import resume
from atoll.serving.offline.kinetics import KineticsShape, completion_cost
from atoll.serving.offline.output_keys import OutputKeys
from atoll.serving.offline.results import FORMAT, GeneratedOutput, ResultFile, earlier_outputs, open_results
from atoll.serving.prompts import Prompt, read_prompts
from atoll.serving.router import NoReplica, RoutedRequest
from atoll.serving.scheduler.prefixes import PrefixGroup, prefix_groups
from atoll.serving.service import Service
from atoll.serving.workers.join_config import SERVING

_DEFAULT_MAX_TOKENS = 256


def run(config: GenerateConfig) -> dict[str, Any]:
    if not config.prompts:
        raise UserError("Give --prompts: a file whose rows have `prompt` or `messages`.")
    if config.out:
        _check_out_is_no_input(config.prompts, config.out)
    with closing(ProgressDisplay()) as display:
        service = Service(resume.at_earlier_commit(config), display.say)
        service.model_info.set_date(resume.template_date(config.out, service.model_info))
        workload = _Workload(config, service)
        for sentence in workload.notes:
            display.say(sentence)
        prompts = workload.prompts
        with open_results(config.out, workload.keys) as results:
            if results.outputs:
                display.say(f"{config.out} already has {len(results.outputs):,} of the {len(prompts):,} completions.")
            job = _GenerationJob(config, service, workload, results, display)
            is_complete = len(results.outputs) >= len(prompts)
            if is_complete:
                summary = job.summary(0.0)
            else:
                with _open_to_joiners(config, service, display):
                    summary = service.run(job.run)
    outputs = [_public_fields(output) for output in results.in_order()]
    return {"outputs": outputs, "out": config.out, **summary}


@contextmanager
def _open_to_joiners(config: GenerateConfig, service: Service, display: ProgressDisplay) -> Iterator[None]:
    if not config.listen:
        yield
        return
    host, port_number = addresses.split(config.listen, "--listen")
    with closing(addresses.listen_on(host, port_number, "--listen")) as port:
        address = addresses.join(*port.getsockname()[:2])
        token, how_to_join = listener_token("serve", config.listen, address, config.relay)
        display.say(how_to_join)
        listener = service.leader.accept_joiners(token, SERVING, port)
        with closing(Presence.of_first(port, config.relay, token, SERVING.verb, display.say)) as presence:
            presence.deliver_to(listener.take)
            yield


def _public_fields(output: GeneratedOutput) -> dict[str, Any]:
    names = ("text", "token_ids", "finish_reason", "reasoning_content", "tool_calls")
    return {name: getattr(output, name) for name in names if getattr(output, name) is not None}


def _prefix_order(prompts: dict[int, list[int]]) -> list[int]:
    """Groups prompts by prefix (BatchLLM). Groups with little prefill go first, and decode beside the rest."""
    indices = list(prompts)
    token_ids = list(prompts.values())

    def mean_prefill_tokens(group: PrefixGroup) -> float:
        num_tokens = sum(len(token_ids[member]) for member in group.members)
        return (num_tokens - group.saved_tokens) / len(group.members)

    groups = sorted(prefix_groups(token_ids), key=mean_prefill_tokens)
    return [indices[member] for group in groups for member in group.members]


def _check_lengths(prompts: list[Prompt], context: int) -> None:
    for prompt in prompts:
        if len(prompt.ids) >= context:
            raise UserError(f"{prompt.place}: {PromptTooLong(len(prompt.ids), context)}")


def _check_out_is_no_input(prompts: str, out: str) -> None:
    source, target = (Path(os.path.expanduser(name)).resolve() for name in (prompts, out))  # noqa: PTH111
    if any(path == source or path.match(str(source)) for path in (target, *target.parents)):
        raise UserError(f"--out {out} would be read as prompts. Give another --out.")


def _reply_rules(prompt: Prompt, model_info: ModelInfo) -> ReplyRules:
    """Calls in a form that cannot be parsed stay in the text, unless a tool is strict."""
    tools = prompt.chat.tools if prompt.chat else []
    functions = [tool["function"] for tool in tools if isinstance(tool["function"], dict)]
    if any(function.get("strict") for function in functions):
        check_tools(tools)
    elif tools and (len(functions) < len(tools) or not model_info.replies.parses_calls):
        return ReplyRules()
    return ReplyRules(tools)


class _Workload:
    """Each prompt, how it is sampled, and the key of its line in `--out`."""

    def __init__(self, config: GenerateConfig, service: Service) -> None:
        self._config = config
        model_info = service.model_info
        self._model_info = model_info
        self._defaults = GenerationDefaults.of(
            read_generation_config(model_info.folder), config.override_generation_config
        )
        self.stops = [*config.stop, *self._defaults.stop_strings]
        self.prompts, self.notes = self._read(config.chat)
        if config.out:
            output_keys = OutputKeys(config, model_info, service.leader.replica.dtype_name)
            self._match_earlier_run(output_keys)
        _check_lengths(self.prompts, model_info.context)
        self.sampling_params = [self._sampling(index, prompt) for index, prompt in enumerate(self.prompts)]
        self.keys = self._keys(output_keys) if config.out else [""] * len(self.prompts)

    def _read(self, as_chat: bool | None) -> tuple[list[Prompt], list[str]]:
        notes = ReadNotes()
        columns = ColumnMapping(column_names(self._config.columns))
        prompts = read_prompts(self._config.prompts or "", self._model_info, as_chat, notes, columns)
        return prompts, notes.sentences()

    def _match_earlier_run(self, keys: OutputKeys) -> None:
        def has_key_of(output: GeneratedOutput, prompt: Prompt) -> bool:
            key = keys.key(prompt.ids, self._sampling(output.index, prompt), self.stops)
            return output.key == key or keys.v1_prompt(output.index, output.key) is not None

        out = self._config.out
        if self._config.chat is None and resume.continued_text(out, self.prompts, keys):
            self.prompts, self.notes = self._read(as_chat=False)
            self.notes.append(
                f"{out} was begun by continuing each prompt as plain text, and goes on that way. "
                "Give another --out to ask in the chat template, as training does."
            )
        self.prompts = resume.recover_date(out, self._model_info, self.prompts, has_key_of)

    def _keys(self, keys: OutputKeys) -> list[str]:
        """A line of version 1 keeps its key."""
        found = [
            keys.key(prompt.ids, sampling, self.stops)
            for prompt, sampling in zip(self.prompts, self.sampling_params, strict=True)
        ]
        is_corrected = False
        for output in earlier_outputs(self._config.out):
            index = output.index
            if not 0 <= index < len(found) or output.key == found[index]:
                continue
            if ids := keys.v1_prompt(index, output.key):
                found[index] = output.key
                sampling = self.sampling_params[index]
                is_corrected |= ids != self.prompts[index].ids
                is_corrected |= bool(sampling.rules or sampling.min_p or sampling.warpers or sampling.grammar)
                is_corrected |= bool(self._defaults.stop_strings or self._defaults.max_new_tokens)
        if is_corrected:
            self.notes.append(
                f"An earlier atoll began {self._config.out}, and read less of the prompts or of the model's generation "
                "config. Its completions stay, and the rest follow all of both."
            )
        return found

    def _sampling(self, index: int, prompt: Prompt) -> SamplingParams:
        config = self._config
        model_info = self._model_info
        defaults = self._defaults
        length = len(prompt.ids)
        end_ids = model_info.chat_stop_ids if prompt.is_chat else model_info.stop_ids
        grammar = None
        try:
            limit = config.max_tokens or defaults.max_tokens(length) or _DEFAULT_MAX_TOKENS
            reply_rules = _reply_rules(prompt, model_info)
            if reply_rules.needs_grammar:
                grammar = model_info.replies.grammar(prompt.ids, reply_rules, end_ids, model_info.stop_ids)
        except UserError as error:
            raise UserError(f"{prompt.place}: {error}") from None
        max_tokens = min(limit, model_info.context - length)
        min_tokens = 0 if grammar else defaults.min_tokens(length)
        sampling: dict[str, Any] = defaults.sampling | ({"top_p": config.top_p} if config.top_p else {})
        return SamplingParams(
            max_tokens,
            temperature=config.temperature or 0.0,
            seed=derive(config.seed, index),
            stop_ids=[] if config.ignore_eos and not grammar else end_ids,
            grammar=grammar,
            rules=defaults.rules(length, max_tokens, end_ids, min_tokens),
            **sampling,
        )


class _GenerationJob:
    """Submits the prompts that have no completion yet, and collects the results."""

    def __init__(
        self,
        config: GenerateConfig,
        service: Service,
        workload: _Workload,
        results: ResultFile,
        display: ProgressDisplay,
    ) -> None:
        self._config = config
        self._service = service
        self._results = results
        self._display = display
        self._prompts = workload.prompts
        self._sampling_params = workload.sampling_params
        self._keys = workload.keys
        self._stops = workload.stops
        self._text_streams = TextStreamFactory(service.model_info.tokenizer)
        self._finished: queue.SimpleQueue[tuple[int, TextDelta]] = queue.SimpleQueue()
        self._commit = hub.commit_of(config.model or "", service.model_info.folder)
        self._counts: Counter[str] = Counter()
        self._lengths: list[tuple[int, int]] = []
        """The prompt and completion tokens of each request that this run has finished."""

    def run(self) -> dict[str, Any]:
        config = self._config
        router = self._service.router
        outputs = self._results.outputs
        self._service.wait_until_ready()
        began = time.perf_counter()
        _check_lengths(self._prompts, router.context)
        remaining = {index: prompt.ids for index, prompt in enumerate(self._prompts) if index not in outputs}
        order = _prefix_order(remaining) if config.group else list(remaining)
        num_sent = 0
        while len(outputs) < len(self._prompts):
            # More than run at once, so that no replica waits for this thread.
            max_unfinished = 2 * config.max_running * max(len(router.replicas), 1)
            indices = order[num_sent : len(self._lengths) + max_unfinished]
            if indices:
                self._submit([self._request_for(index) for index in indices])
                num_sent += len(indices)
            index, completion = self._finished.get()
            self._save(index, completion)
            throughput = self._counts["generated_tokens"] / (time.perf_counter() - began)
            self._display.show("completion", len(outputs), len(self._prompts), f"{throughput:,.0f} tokens/s")
        return self.summary(time.perf_counter() - began)

    def summary(self, seconds: float) -> dict[str, Any]:
        """Totals over the completions that this run has added."""
        counts = self._service.router.counts + self._counts
        names = ["generated_tokens", "prompt_tokens", "cached_tokens", "computed_tokens", "guessed_tokens"]
        names += ["kept_guesses", "passes", "preemptions"]
        if self._config.pool:
            names.append("lookahead_passes")
        return {"seconds": seconds, **{name: counts[name] for name in names}, "cost": self._cost()}

    def _submit(self, requests: list[RoutedRequest]) -> None:
        """A pool that has lost a machine may take no requests until another joins."""
        while True:
            try:
                self._service.router.submit(requests)
                return
            except NoReplica:
                if not self._config.pool:
                    raise
                self._service.wait_until_ready()

    def _cost(self) -> dict[str, float] | None:
        replica = self._service.leader.replica
        config = self._service.model_info.model_config
        if self._config.pool or not (replica.stage and replica.plan and replica.plan.is_whole):
            return None
        cache = replica.stage.cache
        parameters = source.empty_model(config, self._config.trust_remote_code).num_parameters()
        shape = KineticsShape.of(config.get_text_config(), parameters, cache.page_bytes, cache.bytes_per_value)
        costs = [completion_cost(shape, prompt, output, self._config.top_pages) for prompt, output in self._lengths]
        return {"flops": sum(flops for flops, _ in costs), "cache_bytes": sum(size for _, size in costs)}

    def _request_for(self, index: int) -> RoutedRequest:
        prompt = self._prompts[index]
        sampling = self._sampling_params[index]
        before = [] if prompt.is_chat else prompt.ids
        model_info = self._service.model_info
        with_calls = bool(_reply_rules(prompt, model_info).tools)
        decode = model_info.replies.decoder(with_calls) if prompt.is_chat else model_info.decode
        text_stream = self._text_streams(decode, before, self._stops, sampling.stop_ids)
        return RoutedRequest(prompt.ids, sampling, partial(self._on_update, index, text_stream, TextDelta()))

    def _parse(self, prompt: Prompt, completion: TextDelta) -> Reply:
        if not prompt.is_chat:
            return Reply(content=completion.text)
        model_info = self._service.model_info
        parser = model_info.replies.parser(prompt.ids, _reply_rules(prompt, model_info))
        return parser.parse(completion.text, completion.finish or "stop")

    def _on_update(self, index: int, text_stream: TextStream, completion: TextDelta, update: RequestUpdate) -> bool:
        self._counts["cached_tokens"] += update.cached_tokens
        delta = text_stream.take(update)
        self._counts["generated_tokens"] += len(delta.tokens)
        completion.add(delta)
        if completion.finish:
            self._finished.put((index, completion))
        return not completion.finish

    def _save(self, index: int, completion: TextDelta) -> None:
        prompt = self._prompts[index]
        if completion.error:
            advice = " The same command resumes." if self._config.out else ""
            raise AtollError(f"{prompt.place}: {completion.error}{advice}")
        reply = self._parse(prompt, completion)
        # With no random ids, the same command gives the same file.
        calls = [{key: call[key] for key in ("type", "function")} for call in reply.tool_calls]
        output = GeneratedOutput(
            format=FORMAT,
            index=index,
            text=reply.content,
            token_ids=completion.tokens,
            finish_reason=completion.finish or "",
            key=self._keys[index],
            model=self._config.model if self._commit else None,
            commit=self._commit,
            template_date=self._service.model_info.today,
            reasoning_content=reply.reasoning or None,
            tool_calls=calls or None,
        )
        self._results.add(output)
        self._counts["prompt_tokens"] += len(prompt.ids)
        self._lengths.append((len(prompt.ids), len(completion.tokens)))
