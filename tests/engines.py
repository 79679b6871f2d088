"""Engines in the test's own process, where their operations can be counted. Their workers are forked."""

import itertools
import json
import os
import signal
import threading
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import wait
from types import SimpleNamespace

from processes import Process, until

from atoll.config.serve import EngineConfig
from atoll.core.errors import AtollError
from atoll.serving import replica
from atoll.serving.messages import RequestUpdate
from atoll.serving.model_info import ModelInfo
from atoll.serving.replica import first_position
from atoll.serving.runner.parallel_plan import degrees_of
from atoll.serving.workers import child, gpu_group, worker
from atoll.serving.workers.leader import ReplicaLeader


def _run_worker(start_message):
    pipe = SimpleNamespace(start_message=json.loads(start_message), send=lambda **_: None, send_error=print)
    child.ParentPipe = lambda: pipe
    child.main()


class ForkedWorkers:
    """Stands for `LocalWorkers`, whose processes each take seconds to import torch. It restarts one only when told."""

    def __init__(self, monkeypatch, folder, cues=None):
        """`cues` has, by a worker's number, a function that its first process calls at its start."""
        self.processes = {}
        self._folder = folder
        self._lock = threading.Lock()
        self._cues = dict(cues or {})
        self._start_messages = {}
        monkeypatch.setattr("atoll.serving.workers.leader.LocalWorkers", self._for_leader)

    def start(self, number, start_message):
        self._start_messages[number] = start_message
        cues = [self._cues.pop(number)] if number in self._cues else []
        prepare = [*cues, partial(_run_worker, json.dumps(start_message))]
        self.processes[number] = Process([], self._folder / f"worker{number}", prepare)
        threading.Thread(target=self._report_crash, args=(self.processes[number],), daemon=True).start()

    def restart(self, number):
        self.start(number, self._start_messages[number])

    def kill(self, number):
        with self._lock:
            self.processes[number].process.kill()
            self.processes[number].process.join()

    def close(self):
        for number in self.processes:
            self.kill(number)

    def _for_leader(self, on_failure):
        self._on_failure = on_failure
        return self

    def _report_crash(self, started):
        wait([started.process.sentinel])
        with self._lock:
            if started.process.exitcode != -signal.SIGKILL:
                self._on_failure(AtollError(f"A worker has crashed: {started.errors}"))


@contextmanager
def leading(folder, config_type=EngineConfig, say=print, **options):
    """A loaded `ReplicaLeader`. It has torch's kernels unless asked, since Triton's interpreter is slow."""
    usual = {"dtype": "float32", "kernels": "torch", "threads": 1, "max_running": 16, "cache_tokens": 1024}
    config = config_type(**usual | options)
    position = first_position(config, degrees_of(config).size)
    with closing(ReplicaLeader(config, ModelInfo(config, folder), position, say)) as leader:
        leader.load()
        yield leader


def complete(engine, requests, completions=None, after_pass=lambda: None):
    """Each request's updates, added up, by its id. They are also in `completions` if the engine raises."""
    completions = {} if completions is None else completions
    completions |= {request.id: RequestUpdate(request.id) for request in requests}

    def on_report(report):
        for update in report.updates:
            total = completions[update.id]
            for name in ("tokens", "logprobs", "sampled_logprobs", "prompt_logprobs"):
                getattr(total, name).extend(getattr(update, name))
            total.finish = update.finish
        if report.counts.get("passes"):
            after_pass()

    engine.send(*requests)
    engine.run(on_report, lambda: all(total.finish for total in completions.values()))
    return completions


def tokens_of(completions):
    return [total.tokens for total in completions.values()]


def record_plans(folder, patch=setattr):
    """Each stage that loads in this process writes down its device, and the bytes that it plans for its KV cache."""
    load_stage = replica.load_stage

    def recording(config, model, plan, rank, backend, position, weights=None):
        stage = load_stage(config, model, plan, rank, backend, position, weights)
        with (folder / "plans").open("a") as file:
            print(json.dumps([str(backend.device), stage.loaded.cache_bytes]), file=file)
        return stage

    patch(replica, "load_stage", recording)
    patch(worker, "load_stage", recording)


def plans_in(folder, count):
    until(lambda: (folder / "plans").exists() and (folder / "plans").read_text().count("\n") == count, timeout_s=60)
    return [json.loads(line) for line in (folder / "plans").read_text().splitlines()]


def die_at_sum(number):
    start_sum = gpu_group.GpuGroup.sum
    counter = itertools.count(1)

    def dying(self, term):
        if next(counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return start_sum(self, term)

    gpu_group.GpuGroup.sum = dying


def refuse_nccl():
    def failing(*_):
        raise RuntimeError("no space in /dev/shm")

    gpu_group.nccl_group = failing
