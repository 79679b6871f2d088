"""What the tests of `rl` share: rewards, a plain GRPO on stock transformers, and cues for workers."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from families import assert_same_weights
from processes import column, lines

REWARDS = """
import asyncio, os, time

def letters(completion, row):
    return sum(map(str.islower, completion)) / max(len(completion), 1)

def varied(completion, row):
    return sum(map(ord, completion)) % 97 / 97 + row["bonus"]

def fickle(completion, row):
    print("noise")
    match row["bonus"]:
        case 1: raise KeyError("oops")
        case 2: time.sleep(600)
        case 3: return float("nan")
        case 4: os._exit(3)
        case 5: return "1.0"
    return varied(completion, row)

def slow(completion, row):
    time.sleep(0.3)
    return varied(completion, row)

loops = set()

async def judged(completion, row):
    loops.add(asyncio.get_running_loop())
    assert len(loops) == 1
    return varied(completion, row)

def constant(completion, row):
    return 1

def lonely(completion):
    return 1
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def groups_of(run):
    """The lines of the samples, in an order that does not depend on timing."""
    return sorted(lines(run, "answers", "samples.jsonl"), key=lambda line: (line["step"], line["row"]))


def completions_of(run):
    return [(line["step"], line["row"], line["answers"]) for line in groups_of(run)]


def plain_loss(model, groups, temperature=1.0, kl=0.0, reference=None):
    """On-policy GRPO from its formula, with one sample for each rollout."""
    total, count = 0, 0
    for group in groups:
        rewards = torch.tensor(group.rewards, dtype=torch.float64)
        for rollout, advantage in zip(group.rollouts, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            log_p = sampled_logprobs(model, group, rollout, temperature)
            total, count = total - advantage.item() * log_p.sum(), count + len(log_p)
            if kl:
                gap = sampled_logprobs(reference, group, rollout, temperature).detach() - log_p
                total = total + kl * (gap.exp() - gap - 1).sum()
    return total / count


def sampled_logprobs(model, group, rollout, temperature):
    ids = torch.tensor([[*group.prompt.ids, *rollout.ids]])
    logits = model(input_ids=ids, use_cache=False).logits[0, -len(rollout.ids) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(rollout.ids)), rollout.ids][rollout.loss_mask]


def signal_at_pass(number, name):
    """In a worker: it gets the signal in the middle of its rollouts."""
    _before_each_pass(lambda count: count == number and os.kill(os.getpid(), getattr(signal, name)))


def slow_from_pass(number, seconds):
    _before_each_pass(lambda count: count >= number and time.sleep(seconds))


def _before_each_pass(cue):
    from atoll.serving.runner.base import PagedRunner

    start, counts = PagedRunner.start, iter(range(1, 10**9))
    PagedRunner.start = lambda self, pieces: (cue(next(counts)), start(self, pieces))[1]


def hold_commit(step, until_file):
    """In a trainer: it stands still before that commit, and says so."""
    from atoll.training.learner import Learner

    commit = Learner.commit

    def held(self, number, scale):
        if number == step:
            Path(f"{until_file}.held").touch()
            while not Path(until_file).exists():
                time.sleep(0.02)
        return commit(self, number, scale)

    Learner.commit = held


WHOLE_STEP_METRICS = ("loss", "grad_norm", "reward", "samples", "answer_tokens", "cut", "tokens", "kl", "eval_reward")


def assert_as_one_trainer(run, alone):
    assert completions_of(run) == completions_of(alone)
    for key in WHOLE_STEP_METRICS:
        assert column(run, key) == pytest.approx(column(alone, key), rel=1e-3, abs=1e-6), key
    assert_same_weights(run, alone, 5e-6)
