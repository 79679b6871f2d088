"""Continuous batching with chunked prefill, first come first served."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from atoll.serving.kv_cache.block_pool import PAGE, BlockPool, page_key, pages_for, root_key
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence


@dataclass(frozen=True)
class SchedulerLimits:
    pages: int
    batch_tokens: int
    running: int
    guesses: int = 0
    depth: int = 1
    """How many passes may be in flight. They end in the order in which they began."""
    prefix_cache: bool = True
    keeps_answers: bool = True
    """Whether the pages of answers may serve later prompts."""


class Scheduler:
    """Every answer under way gets a token, and prompts fill the rest of the pass.

    A prompt is given all its pages at once. When answers outgrow the pool, the newest gives up its own and waits.
    Sequences in groups, as those of HTTP requests are, take turns: no group keeps another from starting.
    """

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pages = BlockPool(limits.pages)
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        """In the order in which they were let in."""
        self.counts: Counter[str] = Counter()
        self._era = 0

    def add(self, sequence: Sequence) -> None:
        assert pages_for(len(sequence.tokens)) <= self.pages.total
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        assert not sequence.in_flight
        self.waiting.pop(sequence, None)
        self._stop(sequence)

    def renew(self) -> None:
        """The weights have changed, so no later prompt may use a page that exists, or that follows from one."""
        self._era += 1
        self.pages.forget_names()

    def abort(self, piece: ScheduledChunk) -> None:
        """The piece has failed, so pages that are already in the prefix cache were never written.

        The prefix cache is emptied, and the sequences that hold such a page are prefilled again.
        """
        self.renew()
        unwritten = set(piece.sequence.pages[piece.start // PAGE :])
        for sequence in reversed(list(self.running)):
            if sequence is piece.sequence:
                sequence.in_flight = False
            elif not unwritten.isdisjoint(sequence.pages):
                sequence.in_flight = False
                self._preempt(sequence)

    def plan(self, now: float) -> list[ScheduledChunk]:
        """The next pass. It is empty only if nothing waits, or another is in flight."""
        limits = self.limits
        pieces = list[ScheduledChunk]()
        self._admit_other_group()
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        most = min(-(-len(decoding) // limits.depth), limits.batch_tokens)
        for sequence in decoding:
            if len(pieces) < most and not sequence.in_flight and self._make_room(sequence):
                pieces.append(self._piece(sequence, 1, now))
        left = limits.batch_tokens - len(pieces)
        logits_left = limits.running
        admits = True
        for sequence in self._prompts(now, pieces):
            if min(left, logits_left) <= 0:
                break
            was_waiting = sequence in self.waiting
            if was_waiting and not (admits := admits and self._admit(sequence)):
                continue
            count = min(sequence.num_left, left, sequence.wanted + logits_left - sequence.computed)
            if not (count := min(count, self._allowance(now, pieces, sequence))):
                break
            pieces.append(piece := self._piece(sequence, count, now))
            left = left - count
            logits_left = logits_left - piece.num_logits
        for piece in pieces:
            if limits.guesses and piece.sequence.is_decoding and piece.num_logits:
                left -= self._leave_room(piece, left)
        self._rotate_groups(pieces)
        return pieces

    def commit(self, piece: ScheduledChunk, tokens: list[int], now: float) -> None:
        """All of the new `tokens` but the last are guesses that the pass has confirmed."""
        sequence = piece.sequence
        sequence.in_flight = False
        sequence.tokens += tokens
        sequence.computed += max(len(tokens) - 1, 0)
        sequence.wanted = max(sequence.wanted, sequence.computed)
        if tokens and sequence.first_token is None:
            sequence.first_token = now

    def timed(self, pieces: list[ScheduledChunk], seconds: float) -> None:
        """A pass took this long."""

    def _prompts(self, now: float, pieces: list[ScheduledChunk]) -> Iterable[Sequence]:
        """In the order in which they get what is left of the pass."""
        begun = [sequence for sequence in self.running if not (sequence.in_flight or sequence.is_decoding)]
        prompts = begun + list(self.waiting) if len(self.running) < self.limits.running else begun
        group = prompts[0].request.group if prompts else 0
        if group and prompts[0].num_left > self.limits.batch_tokens:
            # It will take several passes, and another client's short prompt may have half of each.
            for place, sequence in enumerate(prompts):
                if sequence.request.group != group and sequence.num_left <= self.limits.batch_tokens // 2:
                    prompts.insert(0, prompts.pop(place))
                    break
        return prompts

    def _admit_other_group(self) -> None:
        """A group that has nothing running takes a place from those that have several."""
        if not self.waiting:
            return
        sizes = Counter(sequence.request.group for sequence in self.running)
        if not any(group and size > 1 for group, size in sizes.items()):
            return
        newcomer = next((sequence for sequence in self.waiting if sequence.request.group not in sizes), None)
        if newcomer is None or self._admit(newcomer):
            return
        spare = []
        for sequence in reversed(self.running):
            if sequence.request.group and sizes[sequence.request.group] > 1 and not sequence.in_flight:
                sizes[sequence.request.group] -= 1
                spare.append(sequence)
        kept = self.running.keys() - spare
        kept_pages = {page for sequence in kept for page in sequence.pages}
        if len(kept_pages) + len(kept) + pages_for(len(newcomer.tokens)) > self.pages.total:
            return
        for sequence in spare:
            self._preempt(sequence)
            if self._admit(newcomer):
                return

    def _rotate_groups(self, pieces: list[ScheduledChunk]) -> None:
        """What is left of a group that has had a share of this prefill goes to the end of the queue."""
        served = {piece.sequence.request.group for piece in pieces if not piece.sequence.num_output} - {0}
        if served:
            for sequence in [sequence for sequence in self.waiting if sequence.request.group in served]:
                self.waiting[sequence] = self.waiting.pop(sequence)

    def _allowance(self, now: float, pieces: list[ScheduledChunk], sequence: Sequence) -> int:
        """The most tokens of this prompt that may join the `pieces`. At least 1 if there are none."""
        return sequence.num_left

    def _piece(self, sequence: Sequence, count: int, now: float) -> ScheduledChunk:
        start = sequence.computed
        is_first = sequence.scheduled is None
        sequence.computed = start + count
        sequence.in_flight = True
        sequence.scheduled = now if is_first else sequence.scheduled
        # A pass stores all keys before it reads any, so even its own later pieces may use these pages.
        exact = sequence.computed if self.limits.keeps_answers else min(sequence.computed, len(sequence.request.prompt))
        while self.limits.prefix_cache and sequence.era == self._era and sequence.num_named < exact // PAGE:
            self.pages.name(sequence.pages[sequence.num_named], self._key(sequence, sequence.num_named))
            sequence.num_named += 1
        num_logits = max(sequence.computed - max(start, sequence.wanted), 0)
        tokens = sequence.tokens[start : start + count]
        brings = is_first and bool(sequence.request.cache)
        return ScheduledChunk(sequence, start, tokens, num_logits, brings_cache=brings)

    def _key(self, sequence: Sequence, place: int) -> bytes:
        keys = sequence.keys
        while len(keys) <= place:
            before = keys[-1] if keys else root_key(sequence.request.adapter, sequence.request.cache_salt)
            keys.append(page_key(before, sequence.tokens[len(keys) * PAGE : (len(keys) + 1) * PAGE]))
        return keys[place]

    def _found(self, sequence: Sequence) -> list[int]:
        found: list[int] = []
        while self.limits.prefix_cache and len(found) < sequence.wanted // PAGE:
            if (page := self.pages.find(self._key(sequence, len(found)))) is None:
                break
            found.append(page)
        return found

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.limits.running:
            return False
        found = self._found(sequence)
        needed = pages_for(len(sequence.tokens))
        # A page is left for each that runs, or it would soon push this one out again.
        if needed - sum(map(self.pages.is_held, found)) + len(self.running) > self.pages.num_free:
            return False
        sequence.pages = [self.pages.hold(page) for page in found]
        sequence.pages += [self.pages.take() for _ in range(needed - len(found))]
        sequence.num_named, sequence.computed, sequence.era = len(found), len(found) * PAGE, self._era
        if sequence.scheduled is None:
            sequence.cached = sequence.computed
            if sequence.request.cache:
                sequence.computed = len(sequence.request.prompt)
        self.running[sequence] = self.waiting.pop(sequence)
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        while sequence in self.running and len(sequence.pages) * PAGE < len(sequence.tokens):
            if self.pages.num_free:
                sequence.pages.append(self.pages.take())
            elif (newest := next(reversed(self.running))).in_flight:
                return False
            else:
                self._preempt(newest)
        return sequence in self.running

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting = {sequence: None, **self.waiting}
        self.counts["preemptions"] += 1

    def _leave_room(self, piece: ScheduledChunk, left: int) -> int:
        sequence = piece.sequence
        sampling = piece.sequence.request.sampling
        room = 0 if sampling.grammar else min(self.limits.guesses, left, sampling.max_tokens - sequence.num_output - 1)
        while len(sequence.pages) * PAGE < piece.stop + room and self.pages.num_free > len(self.running):
            sequence.pages.append(self.pages.take())
        piece.room = max(min(room, len(sequence.pages) * PAGE - piece.stop), 0)
        return piece.room

    def _stop(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        self.pages.release(sequence.pages)
        sequence.pages = []
        sequence.computed = 0
