"""How far one model's predictions are from another's."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from atoll.calibration.streamed_model import StreamedModel, in_batches
from atoll.calibration.tiled_head import TiledHead
from atoll.core.files import cache_dir
from atoll.kernels.select import select_backend
from atoll.models.loading import source
from atoll.models.loading.weights import open_weights
from atoll.models.packing import Packing


class Divergence(NamedTuple):
    """Means over the predicted tokens, in nats."""

    kl: float
    """KL(reference || other), over the whole vocabulary."""
    top1_agreement: float
    reference_loss: float
    loss: float
    num_tokens: int


class Predictions(NamedTuple):
    """A model's distributions for some batches, kept as the inputs of its head."""

    head: TiledHead
    inputs: Sequence[Tensor]


def divergences(
    reference: Path,
    others: Iterable[Path],
    sequences: Sequence[Tensor],
    device: torch.device | None = None,
    trust_remote_code: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Iterator[Divergence]:
    """Of folders with the reference's architecture, on sequences of token ids.

    Only one block is in memory at a time. It raises `NotImplementedError` as `StreamedModel` does.
    """
    backend = select_backend(device or torch.device("cpu"), dtype)
    batches: list[Packing] = []
    expected = None
    for folder in chain([reference], others):
        with open_weights(folder, cache_dir("scratch"), trust_remote_code=trust_remote_code) as weights:
            model = StreamedModel(source.load_config(folder, trust_remote_code), weights, backend, trust_remote_code)
            batches = batches or in_batches(sequences, model.packs, backend.device)
            predictions = Predictions(model.head(), model.head_inputs(batches))
        if expected is None:
            expected = predictions
        else:
            yield compare(model, batches, expected, predictions)


@torch.no_grad()
def compare(model: StreamedModel, batches: Sequence[Packing], reference: Predictions, other: Predictions) -> Divergence:
    totals = torch.zeros(4, dtype=torch.float64)
    for batch, *stored in zip(batches, reference.inputs, other.inputs, strict=True):
        reference_inputs, inputs = map(model.read, stored)
        for chunk in reference.head.chunks(len(inputs)):
            expected = reference.head.logits(reference_inputs[chunk]).log_softmax(1)
            actual = other.head.logits(inputs[chunk]).log_softmax(1)
            agreements = (expected.max(1).indices == actual.max(1).indices).sum().float()
            losses = [-each.gather(1, batch.targets[chunk, None]).sum() for each in (expected, actual)]
            kl = -actual.sub_(expected).mul_(expected.exp_()).sum()
            totals += torch.stack([kl, agreements, *losses]).cpu()
    num_tokens = sum(len(batch.targets) for batch in batches)
    kl_mean, agreement, reference_loss, loss = (totals / max(num_tokens, 1)).tolist()
    return Divergence(max(kl_mean, 0.0), agreement, reference_loss, loss, num_tokens)
