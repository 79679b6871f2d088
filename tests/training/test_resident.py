"""The peak memory of an island whose state lies in files, from loading to export."""

import threading
from types import SimpleNamespace

import pytest
import torch
from channels import connected_channels
from families import final_weights, save_model
from processes import until
from resident import MB, growth, needs_proc
from safetensors.torch import load_file

from atoll.checkpoint.format import read
from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.core.progress import ProgressDisplay
from atoll.models.loading import source
from atoll.models.loading.save import save_random_model
from atoll.models.loading.weights import is_tied, make_meta_model, open_weights
from atoll.net.files.stream import StreamReceiver
from atoll.net.messages import Member
from atoll.sync.base import Replica, with_prefix
from atoll.sync.fingerprint import fingerprint, fingerprints_match
from atoll.training.adapter_options import adapters
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.artifacts.export import export_final
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.elastic.state_receiver import StateReceiver
from atoll.training.elastic.state_sender import StateSender
from atoll.training.job import prepare_job
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import RunLogger
from atoll.training.telemetry.step_timer import StepTimer

pytestmark = needs_proc

BOUND = 48 * MB
"""The weights are 160 MB, of which the embedding is 64."""
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 32768}
    return save_model(tmp_path_factory.mktemp("large"), **sizes)


class InFiles:
    """A learner with one moment, whose commit adds the gradient."""

    executor = SimpleNamespace(log2_loss_scale=None)
    has_gradient = True

    def __init__(self, job, folder):
        model = make_meta_model(job.inputs.model_config)
        model = lora(model) if (lora := adapters(job.config)) else model
        layout = FlatIndex({name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad})
        weights, gradients, moment = (mapped.scratch(layout.size, torch.float32, folder) for _ in range(3))
        self.replica = Replica(layout, weights, gradients, {"moment": moment})

    def commit(self, step, scale):
        for weights, gradients in mapped.chunks(self.replica.weights, self.replica.gradients):
            weights.add_(gradients)
        return 1.0

    def state(self):
        views, replica = self.replica.layout.views, self.replica
        return {
            "weights": views(replica.weights),
            "optimizer": with_prefix("moment", views(replica.optimizer["moment"])),
        }


def draw(*flats):
    for flat in flats:
        for (chunk,) in mapped.chunks(flat):
            chunk.uniform_(-0.1, 0.1)


@pytest.fixture
def island(recipe, large, tmp_path):
    def island(out="run", trained=True, **options):
        job = prepare_job(make(TrainConfig, recipe | {"model": str(large), "data": str(recipe["data"])} | options))
        folder, logger = RunDirectory(tmp_path / out), RunLogger(ProgressDisplay(quiet=True))
        with folder.claim(job.identity):
            folder.write_base(job)
            folder.write_config(job)
        logger.open(folder, [])
        folder.metrics.touch()
        sizing = SimpleNamespace(ceiling_bytes=None, tiers=None, checkpoint_bytes=0)
        made = TrainState(job, folder, logger, CPU, InFiles(job, tmp_path), sizing)
        if trained:
            draw(made.learner.replica.weights, *made.learner.replica.optimizer.values())
            made.step = 1
        return made

    return island


def assert_same_state(one, other):
    for group, tensors in one.items():
        assert all(torch.equal(tensor, other[group][name]) for name, tensor in tensors.items())


def test_loading(large, tmp_path):
    def load():
        assert is_tied(large) and make_meta_model(source.load_config(large))
        with open_weights(large, tmp_path) as weights:
            for tensor in weights.values():
                mapped.MmapAllocator(tmp_path).put(tensor)

    assert growth(load) < BOUND


def test_drawing_holds_one_tensor(large, tmp_path):
    assert growth(lambda: save_random_model(large, tmp_path, seed=0)) < 64 * MB + BOUND


def test_a_checkpoint_is_written_read_and_compared(island):
    first, second = island(), island(trained=False)
    assert growth(CheckpointManager(first, lambda: None).save_now) < BOUND
    assert growth(CheckpointManager(second, lambda: None).resume) < BOUND
    assert growth(second.in_flight.fingerprint) < BOUND
    assert_same_state(first.learner.state(), second.learner.state())
    flats = first.learner.replica.weights, *first.learner.replica.optimizer.values()
    assert fingerprints_match(second.in_flight.fingerprint(), fingerprint([flat.clone() for flat in flats]))


def test_the_fence_does_not_wait_for_a_slow_store(island):
    saved, go = island(), threading.Event()
    keeper, weights = CheckpointManager(saved, lambda: None), saved.learner.replica.weights
    write, before = keeper.folder.write, weights.clone()
    keeper.folder.write = lambda *arguments: go.wait(60) and write(*arguments)

    def save_and_go_on():
        keeper.save(step_s=1000)
        saved.fence()
        draw(weights)
        go.set()
        keeper.wait()

    assert growth(save_and_go_on) < BOUND
    assert_same_state({"weights": saved.learner.replica.layout.views(before)}, keeper.folder.latest().tensors)


@pytest.mark.slow
def test_a_follower_is_sent_the_state_and_a_step(island):
    donor, joiner = island(), island("joiner", trained=False)
    feeds, keeper = StateSender(donor, lambda: None), CheckpointManager(joiner, lambda: None)
    near, far = connected_channels()
    fleet = SimpleNamespace(request_state=lambda _, check: StreamReceiver(near, check))

    def give():
        until(lambda: len(feeds))
        feeds.begin()
        draw(donor.learner.replica.gradients)
        donor.fence()
        donor.commit(2, 1.0)
        donor.reach(2)

    def request_state():
        threading.Thread(target=feeds.serve_follower, args=(far, "joiner"), daemon=True).start()
        (giver := threading.Thread(target=give)).start()
        follower = StateReceiver(joiner, keeper, fleet, Member("a", "donor", "b"), lambda: None)
        while joiner.step < 2:
            assert follower.apply(60)
        giver.join()
        follower.close()

    assert growth(request_state) < 2 * BOUND
    assert_same_state(donor.learner.state(), joiner.learner.state())


def test_a_look_at_the_gradient_leaves_none_of_it(island):
    learner = island(trained=False).learner
    draw(learner.replica.gradients)
    step_timer = StepTimer(learner)
    assert growth(lambda: step_timer.sample_gradient(slice(0, learner.replica.layout.size))) < BOUND
    step_timer.close()


def test_export(island):
    saved = island()
    CheckpointManager(saved, lambda: None).save_now()
    assert growth(lambda: export_final(saved.folder, saved.job.config)) < BOUND
    assert_same_state({"weights": final_weights(saved.folder.path)}, read(*saved.folder.checkpoints.iterdir()).tensors)


def test_export_merges_an_adapter_one_layer_at_a_time(island, large):
    saved, name = island(lora=2), "model.layers.7.mlp.up_proj"
    CheckpointManager(saved, lambda: None).save_now()
    assert growth(lambda: export_final(saved.folder, saved.job.config)) < BOUND
    a, b = (saved.learner.state()["weights"][f"{name}.lora_{side}.default.weight"] for side in "AB")
    merged = load_file(large / "model.safetensors")[f"{name}.weight"] + 2 * b @ a
    exported = final_weights(saved.folder.path)
    torch.testing.assert_close(exported[f"{name}.weight"], merged)
    embedding = load_file(large / "model.safetensors")["model.embed_tokens.weight"]
    embedding[list(saved.job.config.train_token_ids)] = saved.learner.state()["weights"]["token_rows.embedding"]
    assert torch.equal(exported["model.embed_tokens.weight"], embedding)
