"""torch's FSDP2 on a stock model, with each block a unit and the rest another. torchrun starts it."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

from atoll.data.order import SampleOrder
from peers.recipe import BETAS, CLIP, RunFolder, collate, lr_share, make_parser, read_rows


def main() -> None:
    parser = make_parser("--seed")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--dtype", required=True, choices=["float32", "bfloat16"])
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    size = dist.get_world_size()
    rows = read_rows(args.rows)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    mesh = init_device_mesh("cpu", (size,))
    precision = MixedPrecisionPolicy(getattr(torch, args.dtype), torch.float32)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=BETAS, weight_decay=0.0, fused=True)
    folder = RunFolder(args.out)
    order = SampleOrder(len(rows), args.batch, args.seed)
    tokens = 0
    for step in range(1, args.steps + 1):
        optimizer.param_groups[0]["lr"] = args.lr * lr_share(step, args.steps)
        loss = model(**collate([rows[index] for index in order.rows(step)[rank::size]]), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        tokens += sum(len(rows[index]["input_ids"]) for index in order.rows(step))
        if rank == 0:
            folder.step(step, loss=total.item() / size, tokens=tokens)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
