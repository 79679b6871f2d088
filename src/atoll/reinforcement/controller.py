"""A trainer's single controller (HybridFlow): a coroutine for each prompt, and a stream of scored groups."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from torch import Tensor

from atoll.chat.replies.grammar import ReplyRules
from atoll.chat.replies.reply import ToolCall
from atoll.core.errors import PeerLost
from atoll.core.seeds import derive
from atoll.reinforcement.completions import CompletionDecoder
from atoll.reinforcement.functions import FunctionPool, gather_all
from atoll.reinforcement.job import RlJob
from atoll.reinforcement.prompts import PromptSet
from atoll.reinforcement.rewards import TrainerState, WeightedRewards
from atoll.reinforcement.rollouts import Rollout, RolloutGroup
from atoll.reinforcement.tools import ToolFormat, Tools
from atoll.reinforcement.waits import WaitTracker
from atoll.reinforcement.worker_pool import WorkerPool
from atoll.reinforcement.workers import GenerationFailed, InProcessWorker, RolloutWorker
from atoll.serving.messages import SamplingParams
from atoll.training.telemetry.recorder import TimingRecorder

_POLL_S = 0.1
_GENERATE_FOR_S = 1.0
"""How long the trainer's own engine runs between two heartbeats."""


@dataclass(eq=False)
class _GroupTask:
    group: RolloutGroup
    step: int
    position: int
    """Among the prompts of the whole step. It keys the sampling seed, so no rollout depends on its trainer."""
    is_held_out: bool = False
    worker: RolloutWorker | None = None
    """None while it waits for one."""
    future: "Future[None]" = field(init=False)


class RolloutController:
    """Has groups generated and scored. Its methods are for the trainer's thread.

    Step j is trained at weight version j - 1, and its groups start only on weights that lag by at most the staleness
    (AsyncFlow). That bounds the queue, so no rollout is thrown away.
    """

    def __init__(
        self, job: RlJob, pool: WorkerPool, functions: FunctionPool, rewards: WeightedRewards, tools: Tools | None
    ) -> None:
        self._job = job
        self._rl = job.rl
        self._pool = pool
        self._functions = functions
        self._rewards = rewards
        self._tools = tools
        self._tool_format: ToolFormat | None = None
        rules = ReplyRules()
        if tools:
            self._tool_format = ToolFormat(job.model_info, tools)
            rules = ReplyRules(tools.schemas, max_calls=self._tool_format.max_calls)
        self._decoder = CompletionDecoder(job.model_info, rules)
        self._tasks: dict[int, dict[int, _GroupTask]] = {}
        """By step and position. They outlast a failed attempt at their step, as when another trainer is lost."""
        self._is_evaluating = False
        self._last_version = 0
        self._version_offset = 0
        """What the workers' versions are ahead by. They must rise also when a pool goes back to an earlier step."""

    def open(self, weights: Tensor, recorder: TimingRecorder, heartbeat: Callable[[], None]) -> None:
        """`heartbeat` says that the trainer is alive, and raises if it is to stop."""
        self._weights = weights
        self._heartbeat = heartbeat
        self.waits = WaitTracker(self._pool, recorder)

    def resume_after(self, step: int) -> None:
        """If the run has gone back, nothing that later weights have generated is used."""
        if step < self._last_version:
            self._version_offset += self._last_version - step + 1 + self._rl.lag
            self._last_version = step
            self._tasks = {}

    def start_groups(self, step: int, positions: Sequence[int]) -> None:
        """Start those of the step's prompts that have not been started yet."""
        tasks = self._tasks.setdefault(step, {})
        missing = [position for position in positions if position not in tasks]
        rows = self._job.rows(step) if missing else []
        for position in missing:
            row = rows[position]
            tasks[position] = self._start(_GroupTask(RolloutGroup(row, self._job.prompts[row]), step, position))

    def finished_groups(self, step: int, positions: Sequence[int]) -> Iterator[list[RolloutGroup]]:
        """Yield each of these started groups once, as they are scored. Earlier steps are forgotten."""
        self._tasks = {later: tasks for later, tasks in self._tasks.items() if later >= step}
        tasks = [self._tasks[step][position] for position in positions]
        return self._as_finished(tasks, step - 1, self._rl.stream)

    def held_out_groups(self, held_out: PromptSet, rows: Sequence[int], version: int) -> list[RolloutGroup]:
        """Each has one rollout, which is decoded greedily with the weights of that version."""
        self._is_evaluating = True
        try:
            tasks = [
                self._start(_GroupTask(RolloutGroup(row, held_out.prompts[row]), version, position, is_held_out=True))
                for position, row in enumerate(rows)
            ]
            return next(self._as_finished(tasks, version, streams=False))
        finally:
            self._is_evaluating = False

    def poll(self, version: int) -> None:
        """Send the weights to the workers that are due them. A stop signal may end the uncommitted step here."""
        self._heartbeat()
        last_needed = version if self._is_evaluating else max(self._job.steps - 1 - self._rl.lag, 0)
        self._last_version = version
        offset = self._version_offset
        self._pool.update_weights(
            self._weights, version + offset, last_needed + offset, self._is_evaluating, self._heartbeat
        )

    def _start(self, task: _GroupTask) -> _GroupTask:
        task.future = self._functions.submit(self._generate_and_score(task))
        task.future.add_done_callback(lambda _: self._pool.wakeup.set())
        return task

    def _as_finished(self, pending: list[_GroupTask], version: int, streams: bool) -> Iterator[list[RolloutGroup]]:
        pool = self._pool
        while pending:
            pool.wakeup.clear()
            with self.waits.generating():
                self.poll(version)
            done = [task for task in pending if task.future.done()]
            # A trainer that generates by itself gains nothing by starting early, and its micro-batches would be small.
            if len(done) == len(pending) or (done and streams and pool.remote_workers):
                for task in done:
                    task.future.result()
                taken = set(done)
                pending = [task for task in pending if task not in taken]
                yield [task.group for task in done]
            elif pool.own_worker and pool.own_worker.is_busy:
                with self.waits.generating():
                    self._run_own_engine(pool.own_worker)
            else:
                with self.waits.waiting_for([task.worker for task in pending if not task.future.done()]):
                    pool.wakeup.wait(_POLL_S)

    def _run_own_engine(self, worker: InProcessWorker) -> None:
        deadline = time.perf_counter() + _GENERATE_FOR_S
        worker.run(until=lambda: self._pool.wakeup.is_set() or time.perf_counter() > deadline)

    async def _generate_and_score(self, task: _GroupTask) -> None:
        group = task.group
        try:
            group.rollouts = await self._generate_group(task)
        except GenerationFailed as error:
            group.failure = str(error)
            return
        await self._rewards.score(group, self._tools is not None, self._trainer_state(task))

    async def _generate_group(self, task: _GroupTask) -> list[Rollout]:
        """A group stays on one worker, which prefills its prompt once. If that is lost, another starts it anew."""
        size = 1 if task.is_held_out else self._rl.group_size
        min_version = task.step if task.is_held_out else max(task.step - 1 - self._rl.lag, 0)
        while True:
            worker = await self._pool.acquire(task.step, task.position, min_version + self._version_offset, size)
            task.worker = worker
            task.group.worker = worker.name
            try:
                return await gather_all(self._generate_rollout(task, worker, index) for index in range(size))
            except PeerLost:
                task.worker = None

    async def _generate_rollout(self, task: _GroupTask, worker: RolloutWorker, index: int) -> Rollout:
        prompt = task.group.prompt
        rollout = Rollout()
        try:
            for turn_index in range(self._rl.max_turns):
                context = prompt.ids.tolist() + rollout.ids
                turn = await worker.generate(context, self._sampling_params(task, rollout, index, turn_index))
                if turn_index == 0:
                    rollout.version = turn.version - self._version_offset
                rollout.is_truncated = turn.is_truncated
                text_ids = turn.ids if turn.is_truncated else turn.ids[:-1]
                rollout.add_model_turn(self._decoder.text(text_ids, prompt.is_chat), turn.ids, turn.sampled_logprobs)
                if not prompt.is_chat:
                    rollout.content = self._job.model_info.decode(text_ids)
                    break
                reply = self._decoder.reply(context, text_ids, turn.is_truncated)
                rollout.content = reply.content
                is_last_turn = turn.is_truncated or turn_index + 1 == self._rl.max_turns
                if is_last_turn or not await self._call_tools(rollout, reply.tool_calls, prompt.max_tokens):
                    break
            return rollout
        finally:
            self._pool.release(worker)

    def _sampling_params(self, task: _GroupTask, rollout: Rollout, index: int, turn_index: int) -> SamplingParams:
        prompt = task.group.prompt
        model_info = self._job.model_info
        return SamplingParams(
            prompt.max_tokens - len(rollout.ids),
            0.0 if task.is_held_out else self._rl.temperature,
            seed=derive(self._rl.seed, "answer", task.step, task.position, index, turn_index),
            stop_ids=model_info.chat_stop_ids if prompt.is_chat else model_info.stop_ids,
            returns_logprobs=True,
        )

    async def _call_tools(self, rollout: Rollout, calls: list[ToolCall], max_tokens: int) -> bool:
        """True if the model has results to go on from. No other rollout waits for them."""
        if not (self._tools and self._tool_format and calls):
            return False
        rollout.turns[-1]["tool_calls"] = calls
        results = await self._tools.run(calls)
        if results is None:
            rollout.has_tool_failed = True
            return False
        ids = self._tool_format.result_ids(calls, results)
        if len(rollout.ids) + len(ids) >= max_tokens:
            rollout.is_truncated = True
            return False
        rollout.add_tool_results(results, ids)
        return True

    def _trainer_state(self, task: _GroupTask) -> TrainerState:
        """As in TRL, `global_step` counts the steps before the one that trains on the group."""
        job = self._job
        num_done = task.step if task.is_held_out else task.step - 1
        return {"global_step": num_done, "max_steps": job.steps, "epoch": num_done * job.order.batch / job.num_rows}
