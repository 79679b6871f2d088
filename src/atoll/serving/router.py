"""Routes requests to replicas: by load, speed and prefix, from prefill to decode, and away from a lost replica."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from atoll.core.errors import AtollError, describe_failure
from atoll.serving.messages import Cancel, EngineReport, Lora, Request, RequestUpdate, SamplingParams, SetAdapter
from atoll.serving.scheduler.prefixes import common_prefix_length

_MAX_RETRIES = 2
_MAX_KV_TRANSFERS = 8
"""For each prefill replica: how many prompts' KV caches may be on their way to a decode replica."""
_PREFIX_TOKENS_PER_REQUEST = 64
"""A shared prefix of so many tokens offsets one request in a replica's load."""
_MAX_PREFIX_BONUS = 8


class NoReplica(AtollError):
    """No replica can take requests."""


class NoSuchAdapter(AtollError):
    pass


@dataclass(eq=False)
class RoutedReplica:
    """A replica as the router sees it. `send` takes any number of engine commands."""

    send: Callable[..., None]
    context: int
    prefill_only: bool = False
    request_ids: set[int] = field(default_factory=set)
    gauges: dict[str, int] = field(default_factory=dict)
    last_request: Request | None = None
    decode_s: float = 0.0
    """The time of its decode step, or 0 until it has reported one."""


@dataclass(frozen=True)
class RoutedRequest:
    """What a client submits for one completion."""

    prompt: list[int]
    sampling: SamplingParams
    on_update: Callable[[RequestUpdate], bool]
    """Called on some replica's thread. It returns False to cancel the request."""
    adapter: str | None = None
    cache_salt: bytes = b""


@dataclass
class _RequestState:
    """All that another replica needs to continue a request."""

    request: Request
    on_update: Callable[[RequestUpdate], bool]
    arrival_time: float
    output: list[int] = field(default_factory=list)
    replica: RoutedReplica | None = None
    num_retries: int = 0


class Router:
    """Any thread may call it."""

    def __init__(self, say: Callable[[str], None], keeps_requests: bool = False) -> None:
        """With `keeps_requests`, those that lose the last replica wait for the next, and do not fail."""
        self._keeps_requests = keeps_requests
        self._expects_replica = False
        self._last_context = 0
        self.changed = threading.Condition()
        """The router's lock. It is notified when a replica comes or goes."""
        self.replicas: list[RoutedReplica] = []
        self.counts: Counter[str] = Counter()
        self.closed_reason: str | None = None
        self._say = say
        self._no_replica_reason = "The model is not ready yet."
        self._ids = itertools.count(1)
        """For requests, groups and adapters."""
        self._requests: dict[int, _RequestState] = {}
        self._unassigned: dict[int, _RequestState] = {}
        self._kv_transfers: set[int] = set()
        """Requests that have gone to a prefill replica, and have no token from a decode replica yet."""
        self._adapter_ids: dict[str, int] = {}
        self._loras: dict[int, Lora] = {}

    @property
    def unavailable_reason(self) -> str | None:
        if self.closed_reason:
            return self.closed_reason
        if self._decode_replicas or (self._expects_replica and self._last_context):
            return None
        return self._no_replica_reason

    @property
    def context(self) -> int:
        with self.changed:
            self._require_available()
            return max((replica.context for replica in self._decode_replicas), default=self._last_context)

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    @property
    def largest_group(self) -> int:
        """The most unfinished sequences that one client's request has."""
        with self.changed:
            return max(Counter(state.request.group for state in self._requests.values()).values(), default=0)

    def submit(self, requests: Sequence[RoutedRequest], as_group: bool = False) -> list[int]:
        """Submits all or none, and returns their ids. Those for one replica reach it together.

        A group takes turns with other groups in the scheduler.
        """
        with self.changed:
            self._require_available()
            if any(given.adapter and given.adapter not in self._adapter_ids for given in requests):
                raise NoSuchAdapter("The adapter has just been unloaded.")
            ids = []
            group = next(self._ids) if as_group else 0
            for given in requests:
                adapter = self._adapter_ids.get(given.adapter or "", 0)
                request = Request(
                    next(self._ids), given.prompt, given.sampling, adapter, group=group, cache_salt=given.cache_salt
                )
                state = _RequestState(request, given.on_update, time.monotonic())
                self._requests[request.id] = state
                self._unassigned[request.id] = state
                ids.append(request.id)
            self._dispatch()
            return ids

    def cancel(self, request_id: int) -> None:
        with self.changed:
            if state := self._requests.get(request_id):
                if state.replica:
                    state.replica.send(Cancel(request_id))
                self._forget(state)
                self._dispatch()

    def set_adapter(self, name: str, lora: Lora | None) -> None:
        """None unloads the adapter. Unfinished requests keep the one that they began with."""
        with self.changed:
            self._adapter_ids.pop(name, None)
            if lora:
                adapter_id = next(self._ids)
                self._adapter_ids[name] = adapter_id
                self._loras[adapter_id] = lora
                for replica in self.replicas:
                    replica.send(SetAdapter(adapter_id, lora))
            self._drop_unused_adapters()

    def add_replica(self, replica: RoutedReplica) -> None:
        with self.changed:
            replica.send(*(SetAdapter(adapter_id, lora) for adapter_id, lora in self._loras.items()))
            self.replicas.append(replica)
            self._last_context = replica.context
            self._dispatch()
            self.changed.notify_all()

    def remove_replica(self, replica: RoutedReplica, reason: str) -> None:
        """Other replicas continue its requests."""
        with self.changed:
            self._no_replica_reason = f"No replica is left. {reason}"
            if not self.closed_reason:
                self._say(reason)
            self.withdraw_replica(replica, reason)

    def withdraw_replica(self, replica: RoutedReplica, failure: str | None) -> None:
        """As `remove_replica`, but silent. Without a `failure`, it does not count against the replica's requests."""
        with self.changed:
            self.replicas.remove(replica)
            if failure and not self.closed_reason:
                self.counts["lost_replicas"] += 1
            for state in [self._requests[request_id] for request_id in sorted(replica.request_ids)]:
                state.replica = None
                if failure:
                    state.num_retries += 1
                self._kv_transfers.discard(state.request.id)
                self._unassigned[state.request.id] = state
                if state.num_retries > _MAX_RETRIES:
                    self._fail(state, f"The request was tried on {state.num_retries} replicas. {failure}")
            self._dispatch()
            self.changed.notify_all()

    def expect_replica(self) -> None:
        """A replica is on its way. If there has been one before, new requests wait for it and are not refused."""
        with self.changed:
            self._expects_replica = True
            self._no_replica_reason = "The machines are downloading and loading their stages."

    def expect_no_replica(self, reason: str) -> None:
        """While there is no replica, new requests are refused with this reason."""
        with self.changed:
            self._expects_replica = False
            self._no_replica_reason = reason

    def on_report(self, replica: RoutedReplica, report: EngineReport) -> None:
        with self.changed:
            replica.gauges = report.gauges
            replica.decode_s = report.decode_s
            self.counts.update(report.counts)
            for update in report.updates:
                state = self._requests.get(update.id)
                if state and state.replica is replica:
                    self._deliver(state, replica, update)
            self._dispatch()

    def close(self, reason: str) -> None:
        """Fails all unfinished requests, and refuses new ones."""
        with self.changed:
            self.closed_reason = self.closed_reason or reason
            for state in list(self._requests.values()):
                self._fail(state, reason)
            self.changed.notify_all()

    @property
    def _decode_replicas(self) -> list[RoutedReplica]:
        return [replica for replica in self.replicas if not replica.prefill_only]

    def _require_available(self) -> None:
        if reason := self.unavailable_reason:
            raise NoReplica(reason)

    def _deliver(self, state: _RequestState, replica: RoutedReplica, update: RequestUpdate) -> None:
        state.output += update.tokens
        if self._keeps_requests and update.tokens:
            state.num_retries = 0  # It was not this request that broke the earlier replicas.
        try:
            wants_more = state.on_update(update)
        except Exception as error:  # This is the engine's thread, which serves the other requests too.
            replica.send(Cancel(update.id))
            self._fail(state, f"The completion could not be decoded: {describe_failure(error)}.")
            return
        if update.finish:
            self._forget(state)
        elif not wants_more:
            self.cancel(update.id)
        elif replica.prefill_only:
            replica.request_ids.remove(update.id)
            state.replica = None
            state.request = replace(state.request, cache=update.kv_cache)
            self.counts["handed_over_bytes"] += len(update.kv_cache)
            self._unassigned[update.id] = state
        else:
            self._kv_transfers.discard(update.id)

    def _dispatch(self) -> None:
        """Sends each unassigned request to the least loaded replica that can take it."""
        if self._keeps_requests and not self.replicas:
            return
        outgoing: dict[RoutedReplica, list[Request]] = {}
        for state in list(self._unassigned.values()):
            length = len(state.request.prompt) + len(state.output)
            if state.request.sampling.max_tokens:
                length += 1
            large_enough = [replica for replica in self.replicas if replica.context >= length]
            for_prefill = [replica for replica in large_enough if replica.prefill_only and not state.output]
            for_decode = [replica for replica in large_enough if not replica.prefill_only]
            if not for_decode:
                self._fail(state, self.unavailable_reason or "No replica that is left has room for this request.")
            elif not for_prefill or len(self._kv_transfers) < _MAX_KV_TRANSFERS * len(for_prefill):
                replica = _least_loaded(for_prefill or for_decode, state.request)
                outgoing.setdefault(replica, []).append(self._assign(state, replica))
        for replica, requests in outgoing.items():
            replica.send(*requests)

    def _assign(self, state: _RequestState, replica: RoutedReplica) -> Request:
        """Returns the request to send to the replica."""
        waited_s = time.monotonic() - state.arrival_time
        request = replace(
            state.request, output=list(state.output), waited_s=waited_s, prefill_only=replica.prefill_only
        )
        state.replica = replica
        state.request = replace(state.request, cache=b"")
        replica.last_request = state.request
        replica.request_ids.add(request.id)
        if replica.prefill_only:
            self._kv_transfers.add(request.id)
        del self._unassigned[request.id]
        return request

    def _fail(self, state: _RequestState, reason: str) -> None:
        self._forget(state)
        state.on_update(RequestUpdate(state.request.id, finish="error", error=reason))

    def _forget(self, state: _RequestState) -> None:
        request_id = state.request.id
        del self._requests[request_id]
        self._unassigned.pop(request_id, None)
        self._kv_transfers.discard(request_id)
        if state.replica:
            state.replica.request_ids.discard(request_id)
        if len(self._loras) > len(self._adapter_ids):
            self._drop_unused_adapters()

    def _drop_unused_adapters(self) -> None:
        in_use = {state.request.adapter for state in self._requests.values()}
        for adapter_id in self._loras.keys() - self._adapter_ids.values() - in_use:
            del self._loras[adapter_id]
            for replica in self.replicas:
                replica.send(SetAdapter(adapter_id, None))


def _least_loaded(replicas: list[RoutedReplica], request: Request) -> RoutedReplica:
    """A replica's requests, with the new one, weigh as much more as its decode step is slower than the fastest.

    One that has reported no time yet counts as the fastest, so that it gets requests and is measured.
    """
    fastest_s = min((replica.decode_s for replica in replicas if replica.decode_s > 0), default=1.0)

    def load(replica: RoutedReplica) -> float:
        slowness = max(replica.decode_s / fastest_s, 1.0)
        return (len(replica.request_ids) + 1) * slowness - _prefix_bonus(replica, request)

    return min(replicas, key=load)


def _prefix_bonus(replica: RoutedReplica, request: Request) -> float:
    """For a replica that has just seen the same prefix, which it need not compute again."""
    last = replica.last_request
    if not last or last.cache_salt != request.cache_salt:
        return 0
    bonus = common_prefix_length(last.prompt, request.prompt) / _PREFIX_TOKENS_PER_REQUEST
    return min(bonus, _MAX_PREFIX_BONUS)
