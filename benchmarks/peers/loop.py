"""The training loop of the slow-link peers: a stock transformers model, with an exchange plugged in."""

import argparse
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from atoll.data.order import SampleOrder
from peers.recipe import BETAS, CLIP, RunFolder, collate, lr_share, make_parser, read_rows

ISLANDS = 2
INTERFACE = "eth0"
# A dense exchange takes minutes on the slowest links.
TIMEOUT = timedelta(minutes=30)


class Exchange:
    """How the islands combine their work. This one does not: each trains alone."""

    untimed_steps = 0
    """First steps that are not typical of a long run, and are left off the clock."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace) -> None:
        self.model = model

    def finish(self) -> None:
        """Leave the final weights in the model. Off the clock."""


def _parse_flags() -> argparse.Namespace:
    parser = make_parser("--rank", "--seed")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--dtype", required=True, choices=["float32", "bfloat16"])
    parser.add_argument("--addresses", type=lambda text: text.split(","), help="of every island, by rank")
    parser.add_argument("--eval-rows", type=Path, help="without these the run is only timed")
    parser.add_argument("--eval-every", type=int)
    return parser.parse_args()


def _wire_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True).get(INTERFACE)
    return counters.bytes_sent if counters else 0


def train(exchange_type: type[Exchange]) -> None:
    args = _parse_flags()
    torch.set_num_threads(1)
    folder = RunFolder(args.out)
    rows = read_rows(args.rows)
    held_out = read_rows(args.eval_rows) if args.eval_rows else []
    order = SampleOrder(len(rows), args.batch, args.seed)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=BETAS, weight_decay=0.0, fused=True)

    def backward(module: torch.nn.Module, step: int) -> float:
        batch = collate([rows[index] for index in order.rows(step)[args.rank :: ISLANDS]])
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bfloat16"):
            loss = module(**batch, use_cache=False).loss
        loss.backward()
        return loss.item()

    # A timed run may be a single step, which must not pay for the first use of each kernel.
    backward(model, 1)
    optimizer.zero_grad()
    if args.addresses:
        store = f"tcp://{args.addresses[0]}:29500"
        dist.init_process_group("gloo", init_method=store, rank=args.rank, world_size=ISLANDS, timeout=TIMEOUT)
    exchange = exchange_type(model, optimizer, args)
    if held_out:
        folder.evaluate(0, model, held_out)

    tokens = 0
    bytes_before = 0
    steps = args.steps + (0 if held_out else exchange.untimed_steps)
    for step in range(1, steps + 1):
        if step == steps - args.steps + 1:
            if args.addresses:
                dist.barrier()
            bytes_before = _wire_bytes()
            folder.event("started")
        for group in optimizer.param_groups:
            group["lr"] = args.lr * lr_share(step, steps)
        loss = backward(exchange.model, step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        tokens += sum(len(rows[index]["input_ids"]) for index in order.rows(step))
        folder.step(step, loss=loss, tokens=tokens, bytes_sent=_wire_bytes() - bytes_before)
        if held_out and step % args.eval_every == 0 and step < steps:
            folder.evaluate(step, model, held_out)
    folder.event("finished")

    exchange.finish()
    if held_out:
        folder.evaluate(steps, model, held_out)
        model.save_pretrained(args.out / "model")
    if args.addresses:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    train(Exchange)
