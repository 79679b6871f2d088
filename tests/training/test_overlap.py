import pytest
import torch

from atoll.config.train import TrainConfig
from atoll.sync import buckets
from atoll.training.build import build_learner
from atoll.training.job import prepare_job


class Recorder:
    def __init__(self):
        self.sent = []

    def all_reduce(self, tensor):
        self.sent.append((tensor, tensor.clone()))


@pytest.mark.parametrize("options", [{}, {"lora": 2}, {"model": "tiny", "recompute": "all", "micro_tokens": 100}])
def test_buckets_leave_during_backward_and_only_when_complete(options, recipe, monkeypatch, tmp_path):
    monkeypatch.setattr(buckets, "_MIN_VALUES", 1)
    learner, *_ = build_learner(prepare_job(TrainConfig(**recipe | options)), torch.device("cpu"), tmp_path)
    link, replica, unfinished = Recorder(), learner.replica, []
    sender = buckets.GradientBuckets(link, replica.layout, replica.gradients, lambda _: None)

    def ready(name):
        sender.ready(name)
        if link.sent:
            unfinished.append(name)

    learner.compute_gradients(1, [0, 1, 2, 3], ready)
    assert len(link.sent) == len(buckets.plan_buckets(replica.layout)) > 3
    assert len(unfinished) > len(replica.layout.shapes) // 2
    assert all(torch.equal(final, as_sent) for final, as_sent in link.sent)
