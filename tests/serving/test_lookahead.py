"""The real engine on a model of a few lines, whose tokens depend on every entry that it reads from the KV cache."""

import random
from collections import Counter, defaultdict

import pytest
import torch

from atoll.serving.engine import Engine
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE
from atoll.serving.lookahead import Lookahead, passes_in_flight
from atoll.serving.messages import Cancel, Request, SamplingParams
from atoll.serving.output_processor import OutputProcessor
from atoll.serving.scheduler.base import Scheduler, SchedulerLimits

VOCAB = 50
CPU = torch.device("cpu")


def next_token(tokens):
    return hash(tuple(tokens)) % VOCAB


def continuation(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(tokens) - count :]


class FakePipeline:
    """A runner whose passes write the KV cache in the order of their start, even those that are dropped later."""

    depth = 2

    def __init__(self, window):
        self.window = window
        self.cache = {}
        self.in_flight = []
        self.most_in_flight = 0

    def start(self, chunks):
        rows = []
        for chunk in chunks:
            table = chunk.sequence.block_table
            stop = chunk.stop + len(chunk.draft_tokens)
            slots = [(table[position // BLOCK_SIZE], position % BLOCK_SIZE) for position in range(stop)]
            self.cache.update(zip(slots[chunk.start :], chunk.tokens + chunk.draft_tokens, strict=True))
            seen = [self.cache[slot] for slot in slots]
            rows += [next_token(seen[:end]) for end in range(chunk.stop - chunk.num_logits + 1, stop + 1)]
        self.in_flight.append(chunks[0])
        self.most_in_flight = max(self.most_in_flight, len(self.in_flight))

        def logits():
            assert self.in_flight.pop(0) is chunks[0]
            return torch.eye(VOCAB)[rows] if rows else None

        return logits

    def has_room(self):
        return len(self.in_flight) < self.window

    def drop(self, chunks):
        self.in_flight = [each for each in self.in_flight if not any(each is chunk for chunk in chunks)]

    def confirm(self):
        pass

    def forget(self, sequence):
        pass


class FlawedProposer:
    def __init__(self, accuracy):
        self.accuracy = accuracy
        self.random = random.Random(0)

    def propose(self, chunks):
        for chunk in chunks:
            chunk.draft_tokens = self.extend(chunk.sequence, [], chunk.num_draft_slots)

    def extend(self, sequence, drafts, count):
        right = continuation(sequence.tokens + drafts, count)
        return [token if self.random.random() < self.accuracy else (token + 1) % VOCAB for token in right]


def run(requests, accuracy, window, num_blocks=100, cancel_after=None):
    pipeline = FakePipeline(window)
    scheduler = Scheduler(SchedulerLimits(num_blocks, 64, 8, num_draft_tokens=3, depth=2, pipelines_prefill=True))
    proposer = FlawedProposer(accuracy)
    lookahead = Lookahead(scheduler, proposer, pipeline)
    engine = Engine(pipeline, scheduler, OutputProcessor(None, CPU), proposer, CPU, 1000, True, print, lookahead)
    outputs = defaultdict(list)
    counts = Counter()

    def on_report(report):
        counts.update(report.counts)
        for update in report.updates:
            outputs[update.id] += update.tokens
        if counts["passes"] == cancel_after:
            engine.send(Cancel(0))
        if counts["passes"] and not (report.gauges["running"] or report.gauges["waiting"]):
            engine.stop()

    engine.send(*requests)
    engine.run(on_report)
    assert not pipeline.in_flight and scheduler.block_pool.num_used == 0
    return outputs, counts, pipeline.most_in_flight


@pytest.mark.parametrize("seed", range(40))
def test_no_token_changes_under_any_drafts_with_preemption_and_cancelling(seed):
    draw = random.Random(seed)
    opening = draw.choices(range(VOCAB), k=draw.choice([1, 40, 100]))
    requests = [
        Request(
            number,
            opening + draw.choices(range(VOCAB), k=draw.randrange(30)),
            SamplingParams(draw.randrange(10, 70), stop_ids=draw.choice([[], [7]])),
            output=draw.choice([[], [1, 2]]),
        )
        for number in range(draw.choice([1, 1, 2, 4]))
    ]
    cancel_after = draw.choice([None, None, 1, 6])
    outputs, _, _ = run(requests, draw.choice([0.5, 0.9, 1]), draw.choice([2, 8]), draw.choice([14, 100]), cancel_after)
    for request in requests:
        wanted = continuation(request.prompt + request.output, request.sampling.max_tokens - len(request.output))
        if request.sampling.stop_ids and 7 in wanted:
            wanted = wanted[: wanted.index(7) + 1]
        if cancel_after and request.id == 0:
            wanted = wanted[: len(outputs[0])]
        assert outputs[request.id] == wanted


def test_good_drafts_fill_the_pipeline_and_bad_ones_are_not_sent():
    request = Request(0, [1, 2, 3], SamplingParams(200))
    _, good, most_in_flight = run([request], accuracy=1, window=6)
    assert most_in_flight == 6 and good["kept_guesses"] == good["guessed_tokens"] > 180
    _, bad, most_in_flight = run([request], accuracy=0, window=6)
    assert most_in_flight == 1 and bad["guessed_tokens"] < 1.1 * bad["passes"]


def test_the_chunks_of_a_lone_prompt_are_in_flight_together():
    _, counts, most_in_flight = run([Request(0, [1] * 128, SamplingParams(1))], accuracy=1, window=1)
    assert (counts["passes"], most_in_flight) == (4, 2)


def test_a_longer_round_trip_keeps_more_passes_in_flight():
    assert [passes_in_flight(round_trip_s, 0.125) for round_trip_s in (0.1, 0.5, 60)] == [2, 5, 16]
    assert passes_in_flight(0, 0) == 1
