"""The one controller (HybridFlow): a coroutine for each prompt, and a stream of finished groups for the trainer."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from atoll.chat.replies.grammar import ReplyRules
from atoll.chat.replies.reply import ToolCall
from atoll.core.errors import PeerLost
from atoll.core.seeds import derive
from atoll.reinforcement.completions import CompletionDecoder
from atoll.reinforcement.functions import CallFailed, FunctionPool
from atoll.reinforcement.job import RlJob
from atoll.reinforcement.prompts import PromptSet, RlPrompt
from atoll.reinforcement.rewards import Reward
from atoll.reinforcement.rollouts import Rollout, RolloutGroup
from atoll.reinforcement.tools import ToolFormat, Tools
from atoll.reinforcement.waits import WaitTracker
from atoll.reinforcement.worker_pool import WorkerPool
from atoll.reinforcement.workers import GenerationFailed, RolloutWorker
from atoll.serving.messages import SamplingParams
from atoll.training.telemetry.recorder import TimingRecorder

T = TypeVar("T")
_POLL_S = 0.1


@dataclass(eq=False)
class _Task:
    group: RolloutGroup
    step: int
    place: int
    is_held_out: bool = False
    worker: RolloutWorker | None = None
    """None while it waits for one."""


class RolloutController:
    """The groups of step j are trained on at version j - 1, and start only on weights that lag by at most the
    staleness (AsyncFlow). That bounds the queue, and no answer is thrown away.
    """

    def __init__(
        self, job: RlJob, pool: WorkerPool, functions: FunctionPool, reward: Reward, tools: Tools | None
    ) -> None:
        self._job = job
        self._rl = job.rl
        self._pool = pool
        self._functions = functions
        self._reward = reward
        self._tools = tools
        self._dialect = tools and ToolFormat(job.model_info, tools)
        rules = (
            ReplyRules(tools.schemas, max_calls=self._dialect.max_calls) if tools and self._dialect else ReplyRules()
        )
        self._completions = CompletionDecoder(job.model_info, rules)
        self._started: dict[int, dict[_Task, Future[None]]] = {}
        self._is_evaluating = False

    def open(self, weights: Tensor, recorder: TimingRecorder, heartbeat: Callable[[], None]) -> None:
        """`heartbeat` says that the trainer is alive, and raises if it is to stop."""
        self._weights = weights
        self._heartbeat = heartbeat
        self.waits = WaitTracker(self._pool, recorder)

    def groups(self, step: int) -> Iterator[list[RolloutGroup]]:
        """Each of the step's groups once, in the order in which they are finished."""
        assert isinstance(self._job.corpus, PromptSet)
        for later in range(step, min(step + self._rl.lag, self._job.steps) + 1):
            if later not in self._started:
                self._started[later] = self._start(self._job.corpus, self._job.rows(later), later)
        return self._finished(self._started.pop(step), step - 1, self._rl.stream)

    def held_out(self, questions: PromptSet, rows: Sequence[int], version: int) -> list[RolloutGroup]:
        """With one answer each, of the likeliest tokens."""
        self._is_evaluating = True
        groups = next(self._finished(self._start(questions, rows, version, is_held_out=True), version, False))
        self._is_evaluating = False
        return groups

    def tend(self, version: int) -> None:
        """Between the trainer's passes. A step changes nothing before its commit, so a signal may end it here."""
        self._heartbeat()
        needed = version if self._is_evaluating else max(self._job.steps - 1 - self._rl.lag, 0)
        self._pool.bring(self._weights, version, needed, self._is_evaluating)

    def _start(
        self, questions: PromptSet, rows: Sequence[int], step: int, is_held_out: bool = False
    ) -> dict[_Task, Future[None]]:
        tasks = [
            _Task(RolloutGroup(row, questions.all[row]), step, place, is_held_out) for place, row in enumerate(rows)
        ]
        started = {task: self._functions.start(self._roll_out(task)) for task in tasks}
        for future in started.values():
            future.add_done_callback(lambda _: self._pool.news.set())
        return started

    def _finished(
        self, pending: dict[_Task, Future[None]], version: int, streams: bool
    ) -> Iterator[list[RolloutGroup]]:
        pool = self._pool
        waits = self.waits
        while pending:
            pool.news.clear()
            start = time.perf_counter()
            self.tend(version)
            waits.generating_s += time.perf_counter() - start
            done = [task for task, future in pending.items() if future.done()]
            start = time.perf_counter()
            # A trainer that writes the answers itself gains nothing by starting early, and its passes would be small.
            if len(done) == len(pending) or (done and streams and pool.remotes):
                for task in done:
                    pending.pop(task).result()
                yield [task.group for task in done]
            elif pool.own and pool.own.is_asked:
                pool.own.work(lambda: pool.news.is_set() or time.perf_counter() > start + 10 * _POLL_S)  # noqa: B023
                waits.generating_s += time.perf_counter() - start
            else:
                writers = [task.worker for task, future in pending.items() if not future.done()]
                with waits.waiting_for(writers):
                    pool.news.wait(_POLL_S)

    async def _roll_out(self, task: _Task) -> None:
        group = task.group
        try:
            group.answers = await self._generate(task)
            # One goes ahead, so that a reward which hangs on this row holds one process and not all.
            first, *rest = group.answers
            rewards = [await self._score(first, group.question)]
            group.rewards = rewards + await _all(self._score(answer, group.question) for answer in rest)
        except CallFailed as error:
            group.failure = f"The reward {error}."
        except GenerationFailed as error:
            group.failure = str(error)

    async def _generate(self, task: _Task) -> list[Rollout]:
        """A group stays on one worker, which computes its prompt once. If that is lost, another starts it anew."""
        size, version = (1, task.step) if task.is_held_out else (self._rl.group_size, task.step - 1 - self._rl.lag)
        while True:
            task.worker = worker = await self._pool.seat(task.step, task.place, max(version, 0), size)
            task.group.worker = worker.name
            try:
                return await _all(self._answer(task, worker, number) for number in range(size))
            except PeerLost:
                task.worker = None

    async def _answer(self, task: _Task, worker: RolloutWorker, number: int) -> Rollout:
        question = task.group.question
        model_info = self._job.model_info
        answer = Rollout()
        try:
            for count in range(self._rl.max_turns):
                sampling = SamplingParams(
                    question.max_tokens - len(answer.ids),
                    0.0 if task.is_held_out else self._rl.temperature,
                    seed=derive(self._rl.seed, "answer", task.step, task.place, number, count),
                    stop_ids=model_info.chat_stop_ids if question.is_chat else model_info.stop_ids,
                    returns_logprobs=True,
                )
                prompt = question.ids.tolist() + answer.ids
                turn = await worker.write(prompt, sampling)
                written = turn.ids if turn.is_cut else turn.ids[:-1]
                answer.version = answer.version if count else turn.version
                answer.is_cut = turn.is_cut
                text = self._completions.text(written, question.is_chat)
                answer.add({"role": "assistant", "content": text}, turn.ids, turn.sampled_logprobs)
                if not question.is_chat:
                    answer.content = model_info.decode(written)
                    break
                reply = self._completions.reply(prompt, written, turn.is_cut)
                answer.content = reply.content
                is_last = turn.is_cut or count + 1 == self._rl.max_turns
                if is_last or not await self._use_tools(answer, reply.tool_calls, question.max_tokens):
                    break
            return answer
        finally:
            self._pool.done(worker)

    async def _use_tools(self, answer: Rollout, calls: list[ToolCall], max_tokens: int) -> bool:
        """Whether the model has results to go on from. No other answer waits for them."""
        if not (self._tools and self._dialect and calls):
            return False
        answer.turns[-1]["tool_calls"] = calls
        if (results := await self._tools.run(calls)) is None:
            answer.has_tool_failed = True
        elif len(answer.ids) + len(ids := self._dialect.observation(calls, results)) >= max_tokens:
            answer.is_cut = True
        else:
            answer.observe(results, ids)
            return True
        return False

    async def _score(self, answer: Rollout, question: RlPrompt) -> float:
        row = question.row | {"turns": answer.turns} if self._tools else question.row
        return await self._reward.score(answer.content if self._reward.is_built_in else answer.completion, row)


async def _all(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """It lets all of them end before it raises the error of one."""
    tasks = [asyncio.create_task(work) for work in works]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
