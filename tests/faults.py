"""Faults on cue. Each public function gives something for a `Process` to `prepare`."""

import json
import resource
import signal
import sys
import time
from functools import partial

import torch.distributed as dist
from processes import until

from atoll.checkpoint import folder, format
from atoll.checkpoint.remote import RemoteStore
from atoll.kernels.reference.backend import ReferenceBackend
from atoll.methods.gradient_coding.replay import DelayProfile
from atoll.net.collectives.link import Pending
from atoll.parallel.pipeline.runner import PipelineRunner
from atoll.sync.exchange import Exchange
from atoll.training import job
from atoll.training.elastic import best_checkpoint, state_sender
from atoll.training.elastic.state_receiver import StateReceiver
from atoll.training.executors import loss_scaling
from atoll.training.job import prepare
from atoll.training.learner import Learner
from atoll.training.state import TrainState
from atoll.training.work import IslandWork


def _cue(steps, action):
    learn = Learner.compute_gradients

    def learn_on_cue(self, step, *arguments):
        if step in steps:
            action(self)
        return learn(self, step, *arguments)

    Learner.compute_gradients = learn_on_cue


def at(steps, action):
    """For `prepare`: call `action(learner)` as each of these steps begins."""
    return partial(_cue, steps, action)


def _signal_self(numbers, _learner):
    """Once: an island that wakes may take its cue's step again, alone, before it sees that the others went on."""
    if signal.SIGSTOP in numbers:
        # Let its vote on the last step leave. Without that vote, the others can only wait for the failure timeout.
        time.sleep(0.2)
    while numbers:
        signal.raise_signal(numbers.pop(0))


def _signal_while_following(numbers):
    pieces = StateReceiver._receive_snapshot

    def pieces_on_cue(self, stream):
        StateReceiver._receive_snapshot = pieces
        for index, piece in enumerate(pieces(self, stream)):
            if index == 1:
                _signal_self([*numbers], None)
            yield piece

    StateReceiver._receive_snapshot = pieces_on_cue


def signal_at(step, *numbers):
    """`step` may also be "second piece", of the first snapshot that the island is sent."""
    if step == "second piece":
        return partial(_signal_while_following, numbers)
    return at([step], partial(_signal_self, [*numbers]))


def _hold(path, _learner):
    until(path.exists)


def _before_surveys(action):
    survey = Learner.count_router_load
    Learner.count_router_load = lambda self, step, rows, check: (action(step, rows), survey(self, step, rows, check))[1]


def _hold_survey(step, path):
    _before_surveys(lambda now, _rows: now == step and until(path.exists))


def hold_survey_at(step, path):
    return partial(_hold_survey, step, path)


def _note_surveys(path):
    path.touch()
    _before_surveys(lambda _step, rows: path.write_text(f"{path.read_text()} {len(rows)}"))


def note_surveys(path):
    """Write down how many rows each has."""
    return partial(_note_surveys, path)


def hold_at(step, path):
    """Do not begin `step` until `path` exists."""
    return at([step], partial(_hold, path))


def _poison(learner):
    weight = learner.executor.model.model.model.norm.weight

    def once(gradient):
        hook.remove()
        return gradient * float("nan")

    hook = weight.register_hook(once)


def nan_at(steps):
    return at(steps, _poison)


def _nan_on_rank(rank, step, path):
    run = PipelineRunner.run

    def run_on_cue(self, micro_batches, objective, factor, *arguments):
        if dist.get_rank() == rank and path.exists():
            path.unlink()
            factor = float("nan")  # Backward begins with it, so it reaches other ranks as a real NaN would.
        return run(self, micro_batches, objective, factor, *arguments)

    PipelineRunner.run = run_on_cue
    _cue([step], lambda _learner: path.touch())


def nan_on_rank(rank, step, path):
    """Under a layout, whose ranks are forked. Only rank 0 knows the step, and it gives the cue through `path`."""
    return partial(_nan_on_rank, rank, step, path)


def _die_while_saving(_learner):
    format.manifest = lambda *_: signal.raise_signal(signal.SIGKILL)


def killed_saving(step):
    """The tensors of the next checkpoint are written, but not its manifest."""
    return at([step], _die_while_saving)


def _limit_files(_learner):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def disk_full_at(step):
    """The system refuses to write any file beyond the size of a log."""
    return at([step], _limit_files)


def hide_model_path():
    """As if the model lay on another machine: joiners are told a path that leads nowhere."""
    prepare._absolute = lambda name: f"/nowhere{name}"


def _nap(seconds, _learner):
    time.sleep(seconds)


def slow_steps(seconds):
    """Steps as long as a real model's, without the computing."""
    return at(range(10**6), partial(_nap, seconds))


def _wrap(owner, name, wrapper, *settings):
    """`wrapper(*settings, real, *arguments)` takes the place of a function."""
    owner = sys.modules.get(owner, owner)  # A module travels to the new process by name.
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(*settings, real, *arguments))


def _later(seconds, real, *arguments):
    time.sleep(seconds)
    return real(*arguments)


def slow_evaluation(seconds):
    return partial(_wrap, Learner, "evaluate", _later, seconds)


def slow_saves(seconds):
    return partial(_wrap, folder.FolderStore, "write", _later, seconds)


def _touch_first(path, real, *arguments):
    path.touch()
    return real(*arguments)


def note_follower(path):
    """Make `path` when a follower has timed its link, and waits for the next snapshot."""
    return partial(_wrap, state_sender._Transfer, "run", _touch_first, path)


def small_checkpoint_chunks():
    """So that a tiny model's best checkpoint is sent in many."""
    best_checkpoint._CHUNK_BYTES = 30_001


def _crash(_learner):
    raise ZeroDivisionError("on cue")


def crash_at(step):
    return at([step], _crash)


def _die_voting(step, agree, exchange, now):
    if now == step:
        signal.raise_signal(signal.SIGKILL)
    return agree(exchange, now)


def killed_exchanging(step):
    """The gradients have been summed, but the island never says so."""
    return partial(_wrap, Exchange, "agree", _die_voting, step)


def _go_deaf(step, agree, exchange, now):
    link = exchange.link
    if now == step and link.size == 3:
        gather = link.all_gather

        def unheard(*arguments):
            gather(*arguments)
            link._outstanding[object()] = pending = Pending(list, link._pulse)
            if link._failure:
                pending.complete(link._failure)
            return pending

        link.all_gather = unheard
    return agree(exchange, now)


def miss_report(step):
    """From this step's report on, the others get what the island sends, but it gets none until the generation ends."""
    return partial(_wrap, Exchange, "agree", _go_deaf, step)


def _log_rows(path, learn, learner, step, rows, *arguments):
    loss = learn(learner, step, rows, *arguments)
    with path.open("a") as file:
        file.write(json.dumps([step, rows]) + "\n")
    return loss


def log_rows(path):
    return partial(_wrap, Learner, "compute_gradients", _log_rows, path)


def _drift(step, learn, work, now, *arguments):
    result = learn(work, now, *arguments)
    if now == step:
        shared = work._state.in_flight.policy.shared
        (work._state.learner.replica.weights if shared is None else shared)[1234] += 0.05
    return result


def drift_at(step):
    """One value of the common state goes wrong, after this step's backward pass."""
    return partial(_wrap, IslandWork, "learn", _drift, step)


def _rate(last, learning_rate, job, step):
    return learning_rate(job, step) * (step <= last)


def no_learning_after(step):
    return partial(_wrap, job.Job, "learning_rate", _rate, step)


def _slow_copier(seconds, host_copier, devices):
    return partial(_later, seconds, host_copier(devices))


def slow_copies(seconds):
    """For each tensor of a checkpoint."""
    return partial(_wrap, "atoll.checkpoint.capture", "host_copier", _slow_copier, seconds)


def _misload(real, island, *arguments):
    real(island, *arguments)
    island.learner.replica.weights[1234] += 0.05


def wrong_from_the_start():
    return partial(_wrap, TrainState, "__init__", _misload)


def _once_released(path, real, *arguments):
    until(path.exists)
    return real(*arguments)


def hung_disk(path):
    """No checkpoint is written until `path` exists."""
    return partial(_wrap, folder.FolderStore, "write", _once_released, path)


def hung_store(path):
    return partial(_wrap, RemoteStore, "write", _once_released, path)


def _note_compiling(path):
    sys.modules[Learner.__module__]._WORTH_COMPILING_S = 0
    ReferenceBackend.try_compiling = lambda _: path.touch()


def long_enough_to_compile(path):
    """`path` appears in place of any compiling."""
    return partial(_note_compiling, path)


def _paced(token_s, first_step, stalls, began, learn, learner, step, rows, on_ready, check, *rest):
    def clock():
        return time.monotonic() - began.setdefault("at", time.monotonic())

    profile = DelayProfile([token_s * (step >= first_step)], [stalls], 0.0, 1e12)
    end = profile.end_of(0, clock(), sum(learner.source.costs(step, rows)))
    loss = learn(learner, step, rows, lambda _: None, check, *rest)
    while (now := clock()) < end:
        # A stalled machine does not notice that its task was cancelled.
        time.sleep(max(profile.end_of(0, now, 0) - now, min(0.01, end - now)))
        check()
    return loss


def machine(token_s, first_step=0, stalls=()):
    """From that step on, a token takes so long. Nothing moves in the `stalls`, given in seconds from the first pass."""
    return partial(_wrap, Learner, "compute_gradients", _paced, token_s, first_step, stalls, {})


def time_products_at(seconds):
    """A process of a sharded island measures that a GFLOP takes this long."""
    from atoll.training.executors.sharded import worker

    worker.matmul_flops_per_s = lambda *_: 1e9 / seconds


def loss_scale_too_high(patch=setattr):
    """In float16, the first steps all overflow."""
    patch(loss_scaling, "_FIRST_LOG2_SCALE", 18)


def _overflow_forward(learner):
    mlp = learner.executor._inner.model.model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _module, _inputs, output: output * 1e9)


def forward_overflows_from(step):
    return at([step], _overflow_forward)
