"""Continuous batching with chunked prefill, prefix caching and preemption, first come first served."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from atoll.serving.kv_cache.block_pool import BLOCK_SIZE, BlockPool, blocks_for, hash_block, root_hash
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence

_MIN_PIPELINED_TOKENS = 32
"""Each chunk reads all weights again, which fewer tokens do not pay for."""


@dataclass(frozen=True)
class SchedulerLimits:
    num_blocks: int
    batch_tokens: int
    max_running: int
    num_draft_tokens: int = 0
    depth: int = 1
    """How many batches may be in flight. They end in the order in which they began."""
    prefix_cache: bool = True
    caches_completions: bool = True
    """Whether the blocks of generated tokens go into the prefix cache too."""
    pipelines_prefill: bool = False
    """Whether several chunks of one prompt may be in flight, so that all pipeline stages work on a lone prompt."""


class Scheduler:
    """Each running request decodes one token, and prefill chunks fill the rest of the batch.

    A prompt gets all its blocks when it is admitted. When completions outgrow the KV cache, the newest is preempted.
    Groups of sequences, one for each HTTP request, take turns: no group keeps another from starting.
    """

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.block_pool = BlockPool(limits.num_blocks)
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        """In the order of admission."""
        self.counts: Counter[str] = Counter()
        self._cache_generation = 0

    def add(self, sequence: Sequence) -> None:
        assert blocks_for(len(sequence.tokens)) <= self.block_pool.num_blocks
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        assert not sequence.in_flight
        self.waiting.pop(sequence, None)
        self._free(sequence)

    def schedule(self, now: float) -> list[ScheduledChunk]:
        """The next batch. It is empty only if nothing waits, or if another batch is in flight."""
        self._admit_starved_group()
        chunks = self._schedule_decodes(now)
        token_budget = self._schedule_prefills(chunks, now)
        if self.limits.num_draft_tokens:
            for chunk in chunks:
                if chunk.sequence.is_decoding and chunk.num_logits:
                    self._reserve_draft_slots(chunk, token_budget)
                    token_budget -= chunk.num_draft_slots
        self._rotate_groups(chunks)
        return chunks

    def commit(self, chunk: ScheduledChunk, new_tokens: list[int], now: float) -> None:
        """All of the `new_tokens` but the last are accepted draft tokens, which are already in the KV cache."""
        sequence = chunk.sequence
        num_accepted = max(len(new_tokens) - 1, 0)
        sequence.in_flight = sequence.num_computed > chunk.stop
        sequence.tokens += new_tokens
        sequence.num_computed += num_accepted
        sequence.logits_start = max(sequence.logits_start, chunk.stop + num_accepted)
        if new_tokens and sequence.first_token_time is None:
            sequence.first_token_time = now

    def reserve_slots(self, sequence: Sequence, start: int, wanted: int) -> int:
        """Makes room in the KV cache for draft tokens from position `start` on, and returns for how many."""
        pool = self.block_pool
        while len(sequence.block_table) * BLOCK_SIZE < start + wanted and pool.num_free > len(self.running):
            sequence.block_table.append(pool.allocate())
        return max(min(wanted, len(sequence.block_table) * BLOCK_SIZE - start), 0)

    def adopt(self, chunk: ScheduledChunk, now: float) -> None:
        """For a chunk that was launched on a draft token, which has now become its sequence's newest token."""
        taken = self._take_chunk(chunk.sequence, 1, now)
        assert (taken.start, taken.tokens) == (chunk.start, chunk.tokens)

    def record_batch_time(self, chunks: list[ScheduledChunk], seconds: float) -> None:
        """Tells a subclass how long a batch took."""

    def abort(self, chunk: ScheduledChunk) -> None:
        """For a chunk that has failed, and so never wrote blocks that are already in the prefix cache.

        The prefix cache is reset, and the other sequences that hold such a block are prefilled again.
        """
        self.reset_prefix_cache()
        unwritten = set(chunk.sequence.block_table[chunk.start // BLOCK_SIZE :])
        for sequence in reversed(list(self.running)):
            if sequence is chunk.sequence:
                sequence.in_flight = False
            elif not unwritten.isdisjoint(sequence.block_table):
                sequence.in_flight = False
                self._preempt(sequence)

    def reset_prefix_cache(self) -> None:
        """For new weights: no later prompt reuses a block that exists now, or that a running sequence adds to one."""
        self._cache_generation += 1
        self.block_pool.reset_prefix_cache()

    # Filling a batch

    def _schedule_decodes(self, now: float) -> list[ScheduledChunk]:
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        # A pipeline's batches in flight share the sequences evenly.
        max_decodes = min(-(-len(decoding) // self.limits.depth), self.limits.batch_tokens)
        chunks: list[ScheduledChunk] = []
        for sequence in decoding:
            if len(chunks) < max_decodes and not sequence.in_flight and self._allocate_next_slot(sequence):
                chunks.append(self._take_chunk(sequence, 1, now))
        return chunks

    def _schedule_prefills(self, chunks: list[ScheduledChunk], now: float) -> int:
        """Appends to `chunks`, and returns how many more tokens the batch has room for."""
        token_budget = self.limits.batch_tokens - len(chunks)
        logits_budget = self.limits.max_running
        can_admit = True
        for sequence in self._prefill_order(now, chunks):
            if token_budget <= 0 or logits_budget <= 0:
                break
            if sequence in self.waiting:
                can_admit = can_admit and self._admit(sequence)  # None overtakes a sequence that does not fit.
                if not can_admit:
                    continue
            num_tokens = min(
                sequence.num_uncomputed,
                token_budget,
                max(sequence.logits_start - sequence.num_computed, 0) + logits_budget,
                self._pipelined_chunk_tokens(sequence),
                self._max_prefill_tokens(now, chunks, sequence),
            )
            if not num_tokens:
                break
            chunk = self._take_chunk(sequence, num_tokens, now)
            chunks.append(chunk)
            token_budget -= num_tokens
            logits_budget -= chunk.num_logits
        return token_budget

    def _prefill_order(self, now: float, chunks: list[ScheduledChunk]) -> Iterable[Sequence]:
        """The sequences that need prefill, in the order in which they get the rest of the batch."""
        order = [sequence for sequence in self.running if self._takes_prefill_chunk(sequence)]
        if len(self.running) < self.limits.max_running:
            order += self.waiting
        group = order[0].request.group if order else 0
        if group and order[0].num_uncomputed > self.limits.batch_tokens:
            # It will take several batches, and another client's short prompt may have half of each.
            for index, sequence in enumerate(order):
                if sequence.request.group != group and sequence.num_uncomputed <= self.limits.batch_tokens // 2:
                    order.insert(0, order.pop(index))
                    break
        return order

    def _takes_prefill_chunk(self, sequence: Sequence) -> bool:
        if sequence.is_decoding:
            return False
        if sequence.in_flight:
            return self.limits.pipelines_prefill and sequence.num_uncomputed > 0 and not sequence.is_cancelled
        return True

    def _pipelined_chunk_tokens(self, sequence: Sequence) -> int:
        """With too few sequences to fill the pipeline, a prompt is cut into two chunks for each stage."""
        limits = self.limits
        if not limits.pipelines_prefill or len(self.running) + len(self.waiting) >= limits.depth:
            return sequence.num_uncomputed
        num_tokens = len(sequence.tokens) - sequence.num_cached_tokens
        num_chunks = max(min(2 * limits.depth, num_tokens // _MIN_PIPELINED_TOKENS), 1)
        return -(-num_tokens // num_chunks)

    def _max_prefill_tokens(self, now: float, chunks: list[ScheduledChunk], sequence: Sequence) -> int:
        """The most tokens of this prompt that may join the `chunks`. It is at least 1 if the batch is empty."""
        return sequence.num_uncomputed

    def _take_chunk(self, sequence: Sequence, num_tokens: int, now: float) -> ScheduledChunk:
        start = sequence.num_computed
        stop = start + num_tokens
        is_first = sequence.scheduled_time is None
        if is_first:
            sequence.scheduled_time = now
        sequence.num_computed = stop
        sequence.in_flight = True
        if self.limits.prefix_cache and sequence.cache_generation == self._cache_generation:
            self._cache_full_blocks(sequence)
        num_logits = max(stop - max(start, sequence.logits_start), 0)
        has_kv_cache = is_first and bool(sequence.request.cache)
        return ScheduledChunk(sequence, start, sequence.tokens[start:stop], num_logits, imports_kv_cache=has_kv_cache)

    def _reserve_draft_slots(self, chunk: ScheduledChunk, token_budget: int) -> None:
        sequence = chunk.sequence
        sampling = sequence.request.sampling
        wanted = 0
        if not sampling.grammar:
            wanted = min(self.limits.num_draft_tokens, token_budget, sampling.max_tokens - sequence.num_output - 1)
        chunk.num_draft_slots = self.reserve_slots(sequence, chunk.stop, wanted)

    # Admission and preemption

    def _admit(self, sequence: Sequence) -> bool:
        """Moves the sequence from `waiting` to `running`, if there is room for it."""
        if len(self.running) >= self.limits.max_running:
            return False
        pool = self.block_pool
        hits = self._cached_prefix(sequence)
        num_blocks = blocks_for(len(sequence.tokens))
        num_shared = sum(map(pool.is_used, hits))
        # A block is left for each running sequence, or one of them would soon preempt this one.
        if num_blocks - num_shared + len(self.running) > pool.num_free:
            return False

        sequence.block_table = [pool.acquire(block) for block in hits]
        sequence.block_table += [pool.allocate() for _ in range(num_blocks - len(hits))]
        sequence.num_cached_blocks = len(hits)
        sequence.num_computed = len(hits) * BLOCK_SIZE
        sequence.cache_generation = self._cache_generation
        if sequence.scheduled_time is None:
            sequence.num_cached_tokens = sequence.num_computed
            if sequence.request.cache:
                sequence.num_computed = len(sequence.request.prompt)
        del self.waiting[sequence]
        self.running[sequence] = None
        return True

    def _allocate_next_slot(self, sequence: Sequence) -> bool:
        """Makes room in the KV cache for the newest token. That may preempt other sequences, or this one."""
        while sequence in self.running and len(sequence.block_table) * BLOCK_SIZE < len(sequence.tokens):
            if self.block_pool.num_free:
                sequence.block_table.append(self.block_pool.allocate())
                continue
            newest = next(reversed(self.running))
            if newest.in_flight:
                return False
            self._preempt(newest)
        return sequence in self.running

    def _preempt(self, sequence: Sequence) -> None:
        self._free(sequence)
        self.waiting = {sequence: None, **self.waiting}
        self.counts["preemptions"] += 1

    def _free(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        self.block_pool.release(sequence.block_table)
        sequence.block_table = []
        sequence.num_computed = 0

    # Fairness between groups

    def _admit_starved_group(self) -> None:
        """A group that has nothing running preempts sequences of groups that have several."""
        if not self.waiting:
            return
        num_running = Counter(sequence.request.group for sequence in self.running)
        if not any(group and count > 1 for group, count in num_running.items()):
            return
        starved = next((sequence for sequence in self.waiting if sequence.request.group not in num_running), None)
        if starved is None or self._admit(starved):
            return

        victims = []
        for sequence in reversed(self.running):
            group = sequence.request.group
            if group and num_running[group] > 1 and not sequence.in_flight:
                num_running[group] -= 1
                victims.append(sequence)
        kept = self.running.keys() - victims
        kept_blocks = {block for sequence in kept for block in sequence.block_table}
        if len(kept_blocks) + len(kept) + blocks_for(len(starved.tokens)) > self.block_pool.num_blocks:
            return
        for sequence in victims:
            self._preempt(sequence)
            if self._admit(starved):
                return

    def _rotate_groups(self, chunks: list[ScheduledChunk]) -> None:
        """The waiting sequences of a group that is prefilled in this batch go to the end of the queue."""
        served = {chunk.sequence.request.group for chunk in chunks if not chunk.sequence.num_output} - {0}
        if served:
            for sequence in [sequence for sequence in self.waiting if sequence.request.group in served]:
                self.waiting[sequence] = self.waiting.pop(sequence)

    # Prefix caching

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """The blocks that the sequence can reuse. They end before the first position that needs logits."""
        hits: list[int] = []
        if self.limits.prefix_cache:
            for index in range(sequence.logits_start // BLOCK_SIZE):
                block = self.block_pool.cached_block(self._block_hash(sequence, index))
                if block is None:
                    break
                hits.append(block)
        return hits

    def _cache_full_blocks(self, sequence: Sequence) -> None:
        """A forward pass writes all keys before it reads any, so later chunks of the same batch may use the blocks."""
        num_tokens = sequence.num_computed
        if not self.limits.caches_completions:
            num_tokens = min(num_tokens, len(sequence.request.prompt))
        while sequence.num_cached_blocks < num_tokens // BLOCK_SIZE:
            index = sequence.num_cached_blocks
            self.block_pool.add_to_prefix_cache(sequence.block_table[index], self._block_hash(sequence, index))
            sequence.num_cached_blocks += 1

    def _block_hash(self, sequence: Sequence, index: int) -> bytes:
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else root_hash(sequence.request.adapter, sequence.request.cache_salt)
            start = len(hashes) * BLOCK_SIZE
            hashes.append(hash_block(parent, sequence.tokens[start : start + BLOCK_SIZE]))
        return hashes[index]
