"""The engine loop: receive commands, schedule a batch, run the model, sample, commit the tokens, and report them."""

import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from atoll.core.device import synchronize
from atoll.core.errors import PeerLost, describe_failure
from atoll.serving.lookahead import Lookahead
from atoll.serving.messages import Cancel, EngineCommand, EngineReport, Request, RequestUpdate, SetAdapter, SetWeights
from atoll.serving.output_processor import OutputProcessor
from atoll.serving.runner.base import Runner
from atoll.serving.sampling.grammar_process import MatcherState
from atoll.serving.scheduler.base import Scheduler
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence
from atoll.serving.spec_decode import Proposer

_IDLE_POLL_S = 0.25
_NUM_TIMED_PASSES = 32
_MASK_WAIT_S = 0.005
_MASK_WAIT_SHARE = 0.25
"""The engine waits for grammars' token masks for `_MASK_WAIT_S`, or this share of the forward pass if that is longer.

A sequence whose mask comes later misses the next batch.
"""


@dataclass(frozen=True)
class _Batch:
    """A forward pass that has been launched."""

    chunks: list[ScheduledChunk]
    wait_for_logits: Callable[[], Tensor | None]
    start_time: float
    failure: str | None = None
    is_lookahead: bool = False
    """Whether it was launched on draft tokens alone, before the pass that verifies them had ended."""


@dataclass(frozen=True)
class _PendingCommit:
    """A chunk that waits for its grammar's next mask. Its sequence stays in flight, so the others go on without it."""

    chunk: ScheduledChunk
    update: RequestUpdate
    mask: Future[MatcherState]


class Engine:
    """Generates completions on one replica. One thread calls `run`, and any thread may call `send` and `stop`."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        output_processor: OutputProcessor,
        proposer: Proposer | None,
        device: torch.device,
        context: int,
        is_multi_rank: bool,
        say: Callable[[str], None],
        lookahead: Lookahead | None = None,
    ) -> None:
        self.context = context
        """The most tokens that a prompt and its completion may have together."""
        self._runner = runner
        self._scheduler = scheduler
        self._output_processor = output_processor
        self._proposer = lookahead or proposer
        self._lookahead = lookahead
        self._batches = deque[_Batch]()
        """Only pipeline parallelism has more than one in flight."""
        self._decode_times_s = deque[float](maxlen=_NUM_TIMED_PASSES)
        self._device = device
        self._is_multi_rank = is_multi_rank
        self._say = say
        self._commands: queue.SimpleQueue[list[EngineCommand] | None] = queue.SimpleQueue()
        self._sequences: dict[int, Sequence] = {}
        """By request id."""
        self._compiling: dict[Sequence, Future[MatcherState] | None] = {}
        """Sequences that go to the scheduler once their grammar's first mask is ready."""
        self._pending_commits: list[_PendingCommit] = []
        self._updates: list[RequestUpdate] = []
        self._counts = scheduler.counts
        self._phase_start = 0.0
        self._weight_version: int | None = None

    def send(self, *commands: EngineCommand) -> None:
        self._commands.put(list(commands))

    def stop(self) -> None:
        self._commands.put(None)

    @torch.no_grad()
    def run(self, on_report: Callable[[EngineReport], None], should_pause: Callable[[], bool] = lambda: False) -> None:
        """Runs until `stop`, or until `should_pause` with no batch in flight. Raises `PeerLost` if a rank is lost."""
        batches = self._batches
        waits_for_grammars = False
        self._phase_start = time.monotonic()
        on_report(self._take_report())
        while batches or not should_pause():
            if not self._receive_commands(waits_for_grammars):
                return
            self._admit_compiled()
            self._commit_pending()

            self._fill_pipeline()
            waits_for_grammars = not batches and bool(self._compiling or self._pending_commits)

            if batches:
                batch = batches.popleft()
                failure = self._sample_and_commit(batch)
                if failure is not None:
                    self._retry_one_by_one(batch.chunks)

            on_report(self._take_report())
            self._end_phase("deliver")

    # Commands

    def _receive_commands(self, waits_for_grammars: bool) -> bool:
        """Handles all queued commands, and blocks for one if there is no work. Returns False after `stop`."""
        is_idle = waits_for_grammars or not self._sequences
        while is_idle or not self._commands.empty():
            try:
                commands = self._commands.get(timeout=_IDLE_POLL_S)
            except queue.Empty:
                if self._sequences:
                    return True
                self._runner.check()
                continue
            if commands is None:
                return False
            if is_idle:
                self._phase_start = time.monotonic()
                is_idle = False
            for command in commands:
                self._handle(command)
        return True

    def _handle(self, command: EngineCommand) -> None:
        match command:
            case Request():
                self._add_request(command)
            case Cancel():
                self._cancel_request(command.id)
            case SetAdapter():
                self._runner.set_adapter(command.id, command.lora)
            case SetWeights():
                # Running requests continue from the KV cache that the old weights wrote.
                self._runner.set_weights(command.weights)
                self._scheduler.reset_prefix_cache()
                self._weight_version = command.version
                self._end_phase("swap")

    def _add_request(self, request: Request) -> None:
        max_tokens = min(request.sampling.max_tokens, self.context - len(request.prompt))
        num_needed = len(request.output)
        if request.sampling.max_tokens:
            num_needed += 1
        if max_tokens < num_needed:
            error = f"The replica that was left for this request has a context of only {self.context} tokens."
            self._updates.append(RequestUpdate(request.id, finish="error", error=error))
            return
        request = replace(request, sampling=replace(request.sampling, max_tokens=max_tokens))
        sequence = Sequence(request, time.monotonic())
        self._sequences[request.id] = sequence
        if request.sampling.grammar:
            self._compiling[sequence] = None
        else:
            self._scheduler.add(sequence)

    def _cancel_request(self, request_id: int) -> None:
        """A sequence that is in flight is removed when its last chunk is committed."""
        if sequence := self._sequences.get(request_id):
            sequence.is_cancelled = True
            if not sequence.in_flight:
                self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        self._compiling.pop(sequence, None)
        self._scheduler.remove(sequence)
        self._runner.forget(sequence)
        self._output_processor.forget(sequence)
        if self._lookahead:
            self._lookahead.forget(sequence)

    # One batch

    def _fill_pipeline(self) -> None:
        """The scheduler's batches come first. Time that the first stage has left goes to draft tokens."""
        batches = self._batches
        while sum(not batch.is_lookahead for batch in batches) < self._runner.depth:
            chunks = self._scheduler.schedule(time.monotonic())
            if not chunks:
                break
            batches.append(self._launch(chunks))
        while self._lookahead and (chunk := self._lookahead.next_chunk()):
            batches.append(self._launch([chunk], is_lookahead=True))
            self._counts["lookahead_passes"] += 1
            self._counts["guessed_tokens"] += 1

    def _launch(self, chunks: list[ScheduledChunk], is_lookahead: bool = False) -> _Batch:
        start_time = self._end_phase("schedule")
        try:
            if self._proposer and not is_lookahead:
                self._proposer.propose(chunks)
                self._end_phase("guess")
            batch = _Batch(chunks, self._runner.start(chunks), start_time, is_lookahead=is_lookahead)
        except Exception as error:
            batch = _Batch(chunks, lambda: None, start_time, self._describe_or_raise(error))
        self._end_phase("forward")
        return batch

    def _sample_and_commit(self, batch: _Batch) -> str | None:
        """If the forward pass or the sampling fails, it commits nothing and returns the cause."""
        if batch.failure is not None:
            return batch.failure
        try:
            logits = batch.wait_for_logits()
            self._end_phase("forward")
            updates = self._output_processor.process(batch.chunks, logits)
            self._runner.confirm()
        except Exception as error:
            return self._describe_or_raise(error)
        now = self._end_phase("sample")
        batch_s = now - batch.start_time
        self._scheduler.record_batch_time(batch.chunks, batch_s)
        self._counts["passes"] += 1
        if all(chunk.sequence.num_output and len(chunk.tokens) == 1 for chunk in batch.chunks):
            self._decode_times_s.append(batch_s)

        masks = []
        for chunk, update in zip(batch.chunks, updates, strict=True):
            mask = self._output_processor.next_mask(chunk.sequence, update)
            if update and mask:
                masks.append(mask)
                self._pending_commits.append(_PendingCommit(chunk, update, mask))
            else:
                self._commit(chunk, update, now)
        if masks:
            self._wait_for_masks(masks, max(_MASK_WAIT_S, _MASK_WAIT_SHARE * batch_s))
        return None

    def _commit(self, chunk: ScheduledChunk, update: RequestUpdate | None, now: float) -> None:
        """`update` is None for a prefill chunk that is not its prompt's last."""
        sequence = chunk.sequence
        new_tokens = update.tokens if update else []
        if update and sequence.first_token_time is None:
            update.cached_tokens = sequence.num_cached_tokens
            update.prefill_s = now - (sequence.scheduled_time or now)
        self._scheduler.commit(chunk, new_tokens, now)
        self._counts["computed_tokens"] += len(chunk.tokens)
        self._counts["guessed_tokens"] += len(chunk.draft_tokens)
        self._counts["kept_guesses"] += max(len(new_tokens) - 1, 0)
        if self._lookahead:
            goes_on = not (sequence.is_cancelled or (update and update.finish))
            self._drop_batches(self._lookahead.on_commit(sequence, new_tokens, goes_on, now))
            if new_tokens and sequence.in_flight:
                self._counts["kept_guesses"] += 1

        if sequence.is_cancelled:
            self._cancel_request(sequence.request.id)
        elif update:
            if sequence.request.prefill_only and not update.finish:
                update.kv_cache = self._runner.prompt_kv_cache(sequence)
            self._updates.append(update)
            if update.finish or sequence.request.prefill_only:
                self._remove(sequence)

    def _drop_batches(self, chunks: list[ScheduledChunk]) -> None:
        """Each of the chunks is a batch of draft tokens that the model has rejected."""
        dropped = set(map(id, chunks))
        kept = [batch for batch in self._batches if id(batch.chunks[0]) not in dropped]
        self._batches.clear()
        self._batches.extend(kept)
        self._counts["guessed_tokens"] += sum(len(chunk.draft_tokens) for chunk in chunks)

    # Failed batches

    def _describe_or_raise(self, error: Exception) -> str:
        """Raises `PeerLost`, or the GPU's error, if the batch cannot be retried."""
        if isinstance(error, PeerLost):
            raise error
        if self._is_multi_rank:
            # The other ranks are left in the middle of the forward pass, so all of them must start afresh.
            raise PeerLost(f"A forward pass failed: {describe_failure(error)}.") from error
        # After an illegal access or a device-side assert, every CUDA call fails until the process ends.
        synchronize(self._device)
        return describe_failure(error)

    def _retry_one_by_one(self, chunks: list[ScheduledChunk]) -> None:
        """After a failed batch, only the requests that also fail alone get an error.

        The order is kept, since a chunk may read blocks that an earlier one writes.
        """
        for chunk in chunks:
            if chunk.sequence not in self._scheduler.running:
                continue  # It shared blocks with one that failed, and is prefilled again.
            chunk.draft_tokens = []
            failure = self._sample_and_commit(self._launch([chunk]))
            if failure is not None:
                self._say(f"The model failed on a request of {chunk.stop:,} tokens: {failure}.")
                self._scheduler.abort(chunk)
                error = f"The model failed on this request: {failure}."
                self._updates.append(RequestUpdate(chunk.sequence.request.id, finish="error", error=error))
                self._remove(chunk.sequence)

    # Structured output. Other processes compute the token masks.

    def _admit_compiled(self) -> None:
        for sequence, mask in list(self._compiling.items()):
            if mask is None:
                mask = self._output_processor.first_mask(sequence)
                if mask is None:
                    continue
                self._compiling[sequence] = mask
                mask.add_done_callback(self._wake)
            if not mask.done():
                continue
            del self._compiling[sequence]
            update = RequestUpdate(sequence.request.id)
            self._output_processor.apply_grammar(update, mask.result())
            if update.finish:
                self._updates.append(update)
                self._remove(sequence)
            else:
                self._scheduler.add(sequence)

    def _wait_for_masks(self, masks: list[Future[MatcherState]], timeout_s: float) -> None:
        for late in wait(masks, timeout_s).not_done:
            late.add_done_callback(self._wake)
        self._commit_pending()
        self._end_phase("sample")

    def _commit_pending(self) -> None:
        still_pending = []
        for pending in self._pending_commits:
            if pending.mask.done():
                self._output_processor.apply_grammar(pending.update, pending.mask.result())
                self._commit(pending.chunk, pending.update, time.monotonic())
            else:
                still_pending.append(pending)
        self._pending_commits = still_pending

    def _wake(self, _: Future[MatcherState]) -> None:
        self.send()

    # Reports. The names of phases, counts and gauges are those of the Prometheus metrics.

    def _end_phase(self, phase: str) -> float:
        """Charges the time since the last call to `phase`, and returns the present time."""
        now = time.monotonic()
        self._counts[f"{phase}_seconds"] += now - self._phase_start  # type: ignore[assignment]
        self._phase_start = now
        return now

    def _take_report(self) -> EngineReport:
        scheduler = self._scheduler
        gauges = {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(self._compiling),
            "pages_used": scheduler.block_pool.num_used,
            "pages": scheduler.block_pool.num_blocks,
        }
        counts = dict[str, float](self._counts)
        report = EngineReport(self._updates, gauges, counts, self._weight_version, min(self._decode_times_s, default=0))
        self._updates = []
        self._counts.clear()
        return report
