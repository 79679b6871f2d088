"""Gives requests to replicas, and to another one if theirs is lost. Any thread may call it."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from atoll.core.errors import AtollError, describe_failure
from atoll.serving.messages import Cancel, EngineReport, Lora, Order, Request, RequestUpdate, SamplingParams, SetAdapter
from atoll.serving.scheduler.prefixes import shared_length

_RETRIES = 2
_HAND_OVERS = 8
"""For each replica that prefills: how many prompts' caches may be on their way."""
_TOKENS_PER_JOB = 64
_MOST_AFFINITY = 8


class NoReplica(AtollError):
    """No replica can answer."""


class NoSuchAdapter(AtollError):
    pass


@dataclass(eq=False)
class RoutedReplica:
    send: Callable[..., None]
    context: int
    prefills: bool = False
    jobs: set[int] = field(default_factory=set)
    levels: dict[str, int] = field(default_factory=dict)
    last_request: Request | None = None


@dataclass(frozen=True)
class RoutedRequest:
    prompt: list[int]
    sampling: SamplingParams
    listener: Callable[[RequestUpdate], bool]
    """It hears the answer, on some replica's thread, and says whether to go on."""
    adapter: str | None = None
    cache_salt: bytes = b""


@dataclass
class _Job:
    request: Request
    listener: Callable[[RequestUpdate], bool]
    arrived: float
    output: list[int] = field(default_factory=list)
    member: RoutedReplica | None = None
    retries: int = 0


class Router:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.changed, self._say = threading.Condition(), say
        """It is notified when a replica comes or goes."""
        self.members: list[RoutedReplica] = []
        self.counts: Counter[str] = Counter()
        self.closed: str | None = None
        self._trouble = "The model is not ready yet."
        self._ids = itertools.count(1)
        self._jobs = dict[int, _Job]()
        self._held: dict[int, _Job] = {}
        self._handing_over: set[int] = set()
        self._names: dict[str, int] = {}
        self._loras: dict[int, Lora] = {}

    @property
    def trouble(self) -> str | None:
        """Why nothing can be served."""
        return self.closed or (None if self._decoders else self._trouble)

    @property
    def context(self) -> int:
        with self.changed:
            if trouble := self.trouble:
                raise NoReplica(trouble)
            return max(member.context for member in self._decoders)

    @property
    def num_jobs(self) -> int:
        return len(self._jobs)

    @property
    def largest_group(self) -> int:
        """The most unfinished sequences that one client's request has."""
        with self.changed:
            return max(Counter(job.request.group for job in self._jobs.values()).values(), default=0)

    def submit(self, asks: Sequence[RoutedRequest], as_group: bool = False) -> list[int]:
        """All or none. Those that go to one replica arrive there together. A group takes turns with other groups."""
        with self.changed:
            if trouble := self.trouble:
                raise NoReplica(trouble)
            if any(ask.adapter and ask.adapter not in self._names for ask in asks):
                raise NoSuchAdapter("The adapter has just been unloaded.")
            ids = []
            group = next(self._ids) if as_group else 0
            for ask in asks:
                request = Request(next(self._ids), ask.prompt, ask.sampling, self._names.get(ask.adapter or "", 0))
                request = replace(request, group=group, cache_salt=ask.cache_salt)
                self._jobs[request.id] = self._held[request.id] = _Job(request, ask.listener, time.monotonic())
                ids.append(request.id)
            self._dispatch()
            return ids

    def cancel(self, id: int) -> None:
        with self.changed:
            if job := self._jobs.get(id):
                if job.member:
                    job.member.send(Cancel(id))
                self._end(job)
                self._dispatch()

    def set_adapter(self, name: str, lora: Lora | None) -> None:
        """Answers under way keep the adapter that they began with."""
        with self.changed:
            self._names.pop(name, None)
            if lora:
                self._names[name] = number = next(self._ids)
                self._loras[number] = lora
                for member in self.members:
                    member.send(SetAdapter(number, lora))
            self._drop_adapters()

    def add(self, member: RoutedReplica) -> None:
        with self.changed:
            member.send(*(SetAdapter(number, lora) for number, lora in self._loras.items()))
            self.members.append(member)
            self._dispatch()
            self.changed.notify_all()

    def lose(self, member: RoutedReplica, why: str) -> None:
        with self.changed:
            self.members.remove(member)
            self._trouble = f"No replica is left. {why}"
            if not self.closed:
                self.counts["lost_replicas"] += 1
                self._say(why)
            for job in [self._jobs[id] for id in sorted(member.jobs)]:
                job.member, job.retries = None, job.retries + 1
                self._handing_over.discard(job.request.id)
                self._held[job.request.id] = job
                if job.retries > _RETRIES:
                    self._fail(job, f"The request was tried on {job.retries} replicas. {why}")
            self._dispatch()
            self.changed.notify_all()

    def close(self, why: str) -> None:
        with self.changed:
            self.closed = self.closed or why
            for job in list(self._jobs.values()):
                self._fail(job, why)
            self.changed.notify_all()

    def hear(self, member: RoutedReplica, report: EngineReport) -> None:
        with self.changed:
            member.levels = report.levels
            self.counts.update(report.counts)
            for update in report.updates:
                if (job := self._jobs.get(update.id)) and job.member is member:
                    self._advance(job, member, update)
            self._dispatch()

    def _advance(self, job: _Job, member: RoutedReplica, update: RequestUpdate) -> None:
        job.output += update.tokens
        try:
            goes_on = job.listener(update)
        except Exception as error:  # This is the engine's thread, which serves the other requests too.
            member.send(Cancel(update.id))
            self._fail(job, f"The completion could not be decoded: {describe_failure(error)}.")
            return
        if update.finish:
            self._end(job)
        elif not goes_on:
            self.cancel(update.id)
        elif member.prefills:
            member.jobs.remove(update.id)
            job.member, job.request = None, replace(job.request, cache=update.cache)
            self.counts["handed_over_bytes"] += len(update.cache)
            self._held[update.id] = job
        else:
            self._handing_over.discard(update.id)

    @property
    def _decoders(self) -> list[RoutedReplica]:
        return [member for member in self.members if not member.prefills]

    def _dispatch(self) -> None:
        orders: dict[RoutedReplica, list[Order]] = {}
        for id, job in list(self._held.items()):
            length = len(job.request.prompt) + len(job.output) + bool(job.request.sampling.max_tokens)
            able = [member for member in self.members if member.context >= length]
            prefillers = [member for member in able if member.prefills and not job.output]
            if not (decoders := [member for member in able if not member.prefills]):
                self._fail(job, self.trouble or "No replica that is left has room for this request.")
            elif not prefillers or len(self._handing_over) < _HAND_OVERS * len(prefillers):
                member = min(prefillers or decoders, key=lambda member: _load(member, job.request))
                waited_s = time.monotonic() - job.arrived
                output = list(job.output)
                request = replace(job.request, output=output, waited_s=waited_s, hands_over=member.prefills)
                orders.setdefault(member, []).append(request)
                job.member = member
                job.request = replace(job.request, cache=b"")
                member.last_request = job.request
                member.jobs.add(id)
                self._handing_over |= {id} if member.prefills else set()
                del self._held[id]
        for member, requests in orders.items():
            member.send(*requests)

    def _fail(self, job: _Job, why: str) -> None:
        self._end(job)
        job.listener(RequestUpdate(job.request.id, finish="error", error=why))

    def _end(self, job: _Job) -> None:
        del self._jobs[id := job.request.id]
        self._held.pop(id, None)
        self._handing_over.discard(id)
        if job.member:
            job.member.jobs.discard(id)
        if len(self._loras) > len(self._names):
            self._drop_adapters()

    def _drop_adapters(self) -> None:
        for number in self._loras.keys() - self._names.values() - {job.request.adapter for job in self._jobs.values()}:
            del self._loras[number]
            for member in self.members:
                member.send(SetAdapter(number, None))


def _load(member: RoutedReplica, request: Request) -> float:
    """A replica that has just seen the same opening need not compute it again."""
    last = member.last_request
    if not last or last.cache_salt != request.cache_salt:
        return len(member.jobs)
    return len(member.jobs) - min(shared_length(last.prompt, request.prompt) / _TOKENS_PER_JOB, _MOST_AFFINITY)
