"""Sync methods are found by the kind that a preset names."""

import sys
from dataclasses import asdict

import msgspec
import pytest
import torch
from quadratic import one_process, run_fleet

from atoll import methods
from atoll.sync import presets
from atoll.sync.presets import PRESETS, SyncSettings

NEW_METHOD = """
import torch

from atoll.sync.base import SyncPolicy
from atoll.sync.presets import SyncMethod


class Gathered(SyncPolicy):
    def __init__(self, replica):
        self.gradients = replica.gradients

    def send(self, step, unmerged):
        return self.gradients.clone().view(torch.uint8)

    def merge(self, step, payloads, own_index):
        self.gradients.copy_(torch.stack(payloads).view(torch.float32).sum(0))


class GatheredMethod(SyncMethod):
    def make_policy(self, replica, shared):
        return Gathered(replica)


SYNC_METHODS = {"gathered": GatheredMethod}
"""


def test_a_new_method_is_one_file_named_for_its_kind(tmp_path, monkeypatch):
    (tmp_path / "gathered.py").write_text(NEW_METHOD)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    monkeypatch.setattr(presets, "KINDS", presets.KINDS | {"gathered"})
    try:
        fleet = run_fleet(SyncSettings("gathered"), 4)
    finally:
        sys.modules.pop("atoll.methods.gathered", None)
    for exchange in fleet:
        assert type(exchange.in_flight.policy).__name__ == "Gathered"
        torch.testing.assert_close(exchange.replica.weights, one_process(4))


def test_every_preset_has_a_method_that_describes_it_differently():
    assert len({str(settings) for settings in PRESETS.values()}) == len(PRESETS)


@pytest.mark.parametrize("kind", ["sweep", "federated.site", ""])
def test_a_stored_kind_that_no_preset_has_is_refused_before_any_import(kind):
    with pytest.raises(msgspec.ValidationError, match="not a kind of sync method"):
        msgspec.convert(asdict(PRESETS["exact"]) | {"kind": kind}, SyncSettings)
