"""Loads what a process needs, and makes engines of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from atoll.config.options import flag
from atoll.config.serve import EngineConfig
from atoll.core.device import pick_device, pick_dtype, release_memory, reuse_buffers, use_threads
from atoll.core.errors import UserError
from atoll.core.memory_limit import keeping_under
from atoll.core.records import ReadNotes
from atoll.kernels.cpu import library
from atoll.models import source
from atoll.models.adapter_loading import merged_folder
from atoll.models.kernels import Kernels
from atoll.models.virtual_tokens import load_virtual_tokens
from atoll.models.weights import skeleton
from atoll.serving.engine import Engine
from atoll.serving.kv_cache.block_pool import PAGE, pages_for
from atoll.serving.messages import FollowTrainer
from atoll.serving.model_info import ModelInfo
from atoll.serving.output_processor import OutputProcessor
from atoll.serving.prompts import read_prompts
from atoll.serving.runner import placement
from atoll.serving.runner.base import PagedRunner, Runner
from atoll.serving.runner.experts import ExpertHost
from atoll.serving.runner.linear import Arithmetic
from atoll.serving.runner.loading import load_part, weights_of
from atoll.serving.runner.parallel_plan import ServingPlan, degrees_of, divide
from atoll.serving.runner.stage import Stage
from atoll.serving.runner.stock import StockRunner
from atoll.serving.scheduler.base import Scheduler, SchedulerLimits
from atoll.serving.scheduler.targets import TargetScheduler
from atoll.serving.spec_decode import DraftModel, PromptLookup, Proposer
from atoll.serving.weight_sync import TrainedWeights

Say = Callable[[str], None]
_USUAL_CACHE_TOKENS = 2**16
_NEEDS_PAGES = ("memory", "quantize", "speculate", "draft_model", "top_pages", "prefill_workers")


@dataclass(frozen=True)
class ReplicaPosition:
    """Among the processes that one command starts."""

    index: int = 0
    count: int = 1


def choose_arithmetic(config: EngineConfig, place: ReplicaPosition, say: Say) -> Arithmetic:
    """Call it on the thread that will compute. A second pool of OpenMP threads would make all of them sleep early."""
    source.quiet_libraries()
    device = pick_device(place.index)
    code = None
    use_threads(config.threads, place.count)
    if not config.memory:
        reuse_buffers()
    try:
        if device.type != "cpu" and config.kernels == "native":
            raise library.KernelsUnavailable("they are for CPUs")
        code = library.load() if device.type == "cpu" and config.kernels != "torch" else None
    except library.KernelsUnavailable as error:
        if config.kernels == "native":
            raise UserError(f"atoll cannot use its native kernels: {error}. Try --kernels torch.") from None
        say(f"Using torch's kernels. atoll's own are faster and need GCC, but {error}.")
    return Arithmetic(device, pick_dtype(config.dtype, device), config.quantize == "int8", code, config.changes)


def load_stage(
    config: EngineConfig, folder: Path, division: ServingPlan, rank: int, arithmetic: Arithmetic, place: ReplicaPosition
) -> Stage:
    stage = Stage(config, load_part(config, folder, division, rank, arithmetic, place.count), division, arithmetic)
    release_memory()
    return stage


def load_host(
    config: EngineConfig, folder: Path, division: ServingPlan, rank: int, arithmetic: Arithmetic, place: ReplicaPosition
) -> ExpertHost:
    own = {index: [n for n, home in enumerate(ranks) if home == rank] for index, ranks in division.placement.items()}
    with weights_of(config, folder) as weights:
        host = ExpertHost(
            config, folder, weights, own, Kernels(arithmetic.device, arithmetic.compute_dtype), place.count
        )
    release_memory()
    return host


def under_ceiling(config: EngineConfig, say: Say) -> AbstractContextManager[None]:
    return keeping_under(
        config.memory_bytes, lambda taken: say(f"This process took {taken / 1e6:,.0f} MB, above --memory.")
    )


def pages_that_fit(stage: Stage, *others: Stage) -> int:
    return stage.loaded.cache_bytes // max(sum(each.cache.page_bytes for each in (stage, *others)), 1)


class ServingReplica:
    """Its first process. `division` is None for a model that keeps a cache of its own."""

    def __init__(
        self, config: EngineConfig, model_info: ModelInfo, place: ReplicaPosition, is_remote: bool, say: Say
    ) -> None:
        self._config = config
        self._model_info = model_info
        self._place = place
        self._say = say
        self._arithmetic = choose_arithmetic(config, place, say)
        self.dtype_name: Any = str(self._arithmetic.dtype).removeprefix("torch.")
        self.division: ServingPlan | None = None
        self.stage: Stage | None = None
        self._draft: Stage | None = None
        try:
            self.division = divide(config, model_info.model_config, is_remote)
        except NotImplementedError as error:
            self._refuse_options(str(error))
            say(f"This model answers one request at a time in each pass, with no prefix cache: {error}.")
        if self.division and config.affinity:
            self.division = replace(self.division, placement=self._place_experts(config.affinity, self.division))

    def load(self) -> None:
        config = self._config
        arithmetic = self._arithmetic
        folder = self._model_info.folder
        if not self.division:
            model = source.load_model(folder, arithmetic.dtype, config.seed, config.trust_remote_code)
            load_virtual_tokens(model, folder)
            self._stock = StockRunner(model, arithmetic.device, self._say)
            return
        if config.draft_model:
            self._draft, self._guesser = self._load_draft(config.draft_model)
        self.stage = load_stage(config, folder, self.division, 0, arithmetic, self._place)
        if self.stage.loaded.window.is_streaming:
            self._say("The weights do not all fit in memory, so some are read from disk in every pass.")

    def trained(self, follow: FollowTrainer) -> TrainedWeights:
        with weights_of(self._config, self._model_info.folder) as files:
            return TrainedWeights(
                follow, dict(files), partial(skeleton, self._model_info.model_config, self._config.trust_remote_code)
            )

    def count_pages(self, others_fit: list[int]) -> int:
        """Given what the other ranks have room for."""
        config = self._config
        context = self._model_info.context
        wanted = pages_for(config.cache_tokens or max(_USUAL_CACHE_TOKENS, 4 * context))
        if not self.stage:
            return wanted
        fit = min([pages_that_fit(self.stage, *filter(None, [self._draft])), *others_fit])
        if not config.cache_tokens and self._arithmetic.device.type != "cpu":
            wanted = pages_for(config.max_running * context)
        for what, tokens in (
            ("--cache-tokens", config.cache_tokens),
            ("--context", config.context),
            ("A cache of", PAGE),
        ):
            if tokens and pages_for(tokens) > fit:
                raise UserError(f"{what} {tokens} does not fit: the memory that is left holds {fit * PAGE} tokens.")
        return min(wanted, fit)

    def engine(self, num_pages: int, runner: Runner | None = None) -> Engine:
        """With an empty cache."""
        config = self._config
        guesser = PromptLookup() if self._config.num_guesses else None
        for stage in filter(None, [self.stage, self._draft]):
            stage.open(num_pages)
        has_ranks = runner is not None
        runner = runner or (PagedRunner(self.stage) if self.stage else self._stock)
        reuses = config.prefix_cache and bool(self.stage)
        limits = SchedulerLimits(
            num_pages,
            config.batch_tokens,
            config.max_running,
            config.num_guesses,
            runner.depth,
            reuses,
            not config.top_pages,
        )
        has_targets = config.ttft or config.tpot
        scheduler = TargetScheduler(limits, config.ttft, config.tpot) if has_targets else Scheduler(limits)
        context = min(self._model_info.context, num_pages * PAGE)
        answers = OutputProcessor(self._model_info.grammars)
        return Engine(
            runner, scheduler, answers, self._guesser if self._draft else guesser, context, has_ranks, self._say
        )

    def _place_experts(self, sample: str, division: ServingPlan) -> dict[int, list[int]]:
        config = self._config
        prompts = read_prompts(sample, self._model_info, False, ReadNotes())
        chosen = placement.trace(
            self._model_info.folder, (p.ids for p in prompts), config.seed, config.trust_remote_code
        )
        placed = {index: placement.by_affinity(chosen[index], ranks) for index, ranks in division.placement.items()}
        before, after = (fmean(placement.trips(chosen[i], way[i]) for i in way) for way in (division.placement, placed))
        self._say(f"By --affinity, a token makes {after:.2f} trips to other ranks in a layer, and not {before:.2f}.")
        release_memory()
        return placed

    def _refuse_options(self, reason: str) -> None:
        degrees = degrees_of(self._config)
        given = [flag(name) for name in _NEEDS_PAGES if getattr(self._config, name)]
        for option in given + [str(replace(degrees, dp=1))] * (degrees.size > degrees.dp):
            raise UserError(f"This model cannot take {option}: {reason}.")

    def _load_draft(self, name: str) -> tuple[Stage, Proposer]:
        # It stays whole in memory, and the model has what is then left under the ceiling.
        config = replace(
            self._config, layout=None, overlap="auto", stages=None, affinity=None, context=None, memory=None
        )
        folder = source.require_weights(merged_folder(name, trust_remote_code=config.trust_remote_code))
        model_info = ModelInfo(config, folder)
        if model_info.tokenizer.get_vocab() != self._model_info.tokenizer.get_vocab():
            raise UserError(
                f"--draft-model {name} has another tokenizer than the model. Leave it out, and use --speculate."
            )
        if model_info.context < self._model_info.context:
            raise UserError(f"--draft-model {name} has a shorter context. Add --context {model_info.context}.")
        try:
            division = divide(config, model_info.model_config)
        except NotImplementedError as error:
            raise UserError(f"--draft-model {name} cannot guess: {error}.") from None
        stage = load_stage(config, model_info.folder, division, 0, self._arithmetic, self._place)
        return stage, DraftModel(PagedRunner(stage), min(model_info.vocabulary, self._model_info.vocabulary))
