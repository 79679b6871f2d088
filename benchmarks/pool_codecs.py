"""What each `--pool-codec` costs in quality, beside plain 4-bit rounding and a learned bottleneck of the same size.

The model is cut twice, as in a pool: after its middle block, and after its last, before the final norm. Activations
and their gradients are compressed at both cuts, one micro-batch at a time. The cosine compares the gradient of all
weights with the exact one. Speeds are of one thread's core time, on the activations of the middle cut.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import print_table
from torch import Tensor, nn
from torch.nn import functional as F

from atoll.codecs.activations import FORMATS, ActivationFormat, decode_activations, encode_activations
from atoll.models.loading import source

RoundTrip = Callable[[Tensor], tuple[Tensor, int]]
"""From [tokens, hidden] values to what the receiver gets, and the bytes that it took."""
Cut = Callable[[Tensor], Tensor]
"""From a block's output, as [sequences, tokens, hidden], to the next stage's input."""

INT4_BITS = 4.5
PLAIN_BLOCK = 32
CONTESTANTS = (*FORMATS, "int4-one-token", "plain-4-bit", "principal-directions", "learned-bottleneck")


def through_codec(format: ActivationFormat, values: Tensor) -> tuple[Tensor, int]:
    payload = encode_activations(values, format)
    return decode_activations(payload, values.shape), len(payload)


def token_by_token(values: Tensor) -> tuple[Tensor, int]:
    """As in decoding, where the codec sees no other token."""
    tokens, sizes = zip(*(through_codec("int4", token) for token in values.split(1)), strict=True)
    return torch.cat(tokens), sum(sizes)


def plain_rounding(values: Tensor) -> tuple[Tensor, int]:
    """4 bits, with a 16-bit scale for each block."""
    blocks = values.reshape(-1, PLAIN_BLOCK)
    scales = (blocks.abs().amax(1, keepdim=True) / 7.5).clamp(min=1e-30)
    rounded = ((blocks / scales).floor().clamp(-8, 7) + 0.5) * scales
    return rounded.view_as(values), values.numel() // 2 + 2 * len(blocks)


class Wire:
    """Compresses what passes through it, forward and backward, and counts the bytes."""

    def __init__(self, round_trip: RoundTrip) -> None:
        self._round_trip = round_trip
        self.num_bytes = 0

    def __call__(self, values: Tensor) -> Tensor:
        received = self._send(values.detach()) + (values - values.detach())
        if received.requires_grad:
            received.register_hook(self._send)
        return received

    def _send(self, values: Tensor) -> Tensor:
        received, num_bytes = self._round_trip(values.flatten(0, 1))
        self.num_bytes += num_bytes
        return received.view_as(values)


class Bottleneck(nn.Module):
    """A linear encoder and decoder, which start as the principal directions. The coordinates travel as int8."""

    def __init__(self, samples: Tensor, wire: Wire) -> None:
        super().__init__()
        tokens = samples[:, 1:].flatten(0, 1)
        rank = int(tokens.shape[1] * INT4_BITS / 8)
        self.mean = tokens.mean(0)
        directions = torch.linalg.eigh(tokens.T.cov()).eigenvectors[:, -rank:]
        self.encoder = nn.Parameter(directions.clone())
        self.decoder = nn.Parameter(directions.T.clone())
        self.wire = wire

    def forward(self, hidden: Tensor) -> Tensor:
        """Each sequence's first token goes whole, and is not counted."""
        coordinates = self.wire((hidden[:, 1:] - self.mean) @ self.encoder)
        return torch.cat([hidden[:, :1], coordinates @ self.decoder + self.mean], 1)


@contextmanager
def cut_at(model: Any, cuts: Sequence[Cut]) -> Iterator[None]:
    blocks = model.base_model.layers
    before_cuts = [blocks[len(blocks) // 2 - 1], blocks[-1]]
    hooks = [
        block.register_forward_hook(lambda _, __, output, cut=cut: cut(output))
        for block, cut in zip(before_cuts, cuts, strict=True)
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def activations(model: Any, batches: Sequence[Tensor]) -> list[Tensor]:
    """Those of each cut."""
    seen: list[list[Tensor]] = [[], []]
    with cut_at(model, [each.append for each in seen]):
        for ids in batches:
            model.base_model(ids)
    return [torch.cat(each) for each in seen]


def fit_bottlenecks(model: Any, batches: Sequence[Tensor], wire: Wire, lr: float) -> list[Bottleneck]:
    """One step for each micro-batch, toward the exact model's predictions."""
    bottlenecks = [Bottleneck(samples, wire) for samples in activations(model, batches)]
    optimizer = torch.optim.Adam([p for each in bottlenecks for p in each.parameters()], lr)
    model.requires_grad_(False)
    for ids in batches if lr else []:
        exact = model(ids).logits.log_softmax(-1)
        with cut_at(model, bottlenecks):
            F.kl_div(model(ids).logits.log_softmax(-1), exact, reduction="batchmean", log_target=True).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.requires_grad_(True)
    return bottlenecks


@torch.no_grad()
def mean_loss(model: Any, batches: Sequence[Tensor]) -> float:
    return sum(model(ids, labels=ids).loss.item() for ids in batches) / len(batches)


def gradient(model: Any, batches: Sequence[Tensor]) -> list[Tensor]:
    model.zero_grad()
    for ids in batches:
        model(ids, labels=ids).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def cosine(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    def dot(ones: Sequence[Tensor], others: Sequence[Tensor]) -> float:
        return sum((one * other).sum(dtype=torch.float64).item() for one, other in zip(ones, others, strict=True))

    return dot(first, second) / math.sqrt(dot(first, first) * dot(second, second))


def speeds(format: ActivationFormat, values: Tensor) -> list[str]:
    """Millions of values a second, of encoding and of decoding."""
    payload = encode_activations(values, format)
    cells = []
    for work in (partial(encode_activations, values, format), partial(decode_activations, payload, values.shape)):
        start = time.thread_time()
        for _ in range(50):
            work()
        cells.append(f"{50 * values.numel() / (time.thread_time() - start) / 1e6:,.0f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="plain text, such as WikiText-2's test set")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--sequences", type=int, default=2, help="in each micro-batch")
    parser.add_argument("--loss-batches", type=int, default=12, help="micro-batches for the held-out loss")
    parser.add_argument("--gradient-batches", type=int, default=2, help="micro-batches for the gradient")
    parser.add_argument("--fit-batches", type=int, default=24, help="other micro-batches, to fit the bottleneck")
    parser.add_argument("--fit-lr", type=float, default=1e-4)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS, metavar="CODEC")
    args = parser.parse_args()
    torch.set_num_threads(1)
    source.quiet_libraries()
    folder = source.resolve(args.model)
    model = source.load_model(folder).eval()
    model.config.use_cache = False
    ids = torch.tensor(source.load_tokenizer(folder)(args.text.read_text(encoding="utf-8")).input_ids)
    windows = ids[: len(ids) // args.seq_len * args.seq_len].view(-1, args.seq_len)
    batches = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))].split(args.sequences)
    if len(batches) <= args.loss_batches + args.fit_batches:
        parser.error(f"{args.text} has only {len(batches)} micro-batches. Give a longer text.")
    held_out = batches[: args.loss_batches]
    for_fitting = batches[args.loss_batches :][: args.fit_batches]
    middle = activations(model, held_out[:1])[0].flatten(0, 1)

    wires = {format: Wire(partial(through_codec, format)) for format in FORMATS}
    wires["int4-one-token"] = Wire(token_by_token)
    wires["plain-4-bit"] = Wire(plain_rounding)
    contestants: dict[str, Sequence[Cut]] = {name: [wire, wire] for name, wire in wires.items()}
    for name, lr in (("principal-directions", 0.0), ("learned-bottleneck", args.fit_lr)):
        if name in args.only:
            wires[name] = Wire(partial(through_codec, "int8"))
            contestants[name] = fit_bottlenecks(model, for_fitting, wires[name], lr)

    exact_loss = mean_loss(model, held_out)
    exact_gradient = gradient(model, held_out[: args.gradient_batches])
    rows = []
    for name in args.only:
        cuts = contestants[name]
        wires[name].num_bytes = 0
        with cut_at(model, cuts):
            loss = mean_loss(model, held_out)
            bits = 8 * wires[name].num_bytes / (len(cuts) * len(held_out) * middle.numel())
            similarity = cosine(gradient(model, held_out[: args.gradient_batches]), exact_gradient)
        quality = [f"{loss / exact_loss:.4f}", f"{math.exp(loss - exact_loss):.4f}", f"{similarity:.4f}"]
        rows.append([name, f"{bits:.2f}", *quality, *(speeds(name, middle) if name in FORMATS else ["", ""])])
    print(f"{args.model}: the exact loss is {exact_loss:.4f}, on {sum(map(torch.numel, held_out)):,} tokens.")
    quality_columns = ["loss over exact", "perplexity over exact", "gradient cosine"]
    print_table(["codec", "bits a value", *quality_columns, "encodes M values/s", "decodes M values/s"], rows)


if __name__ == "__main__":
    main()
