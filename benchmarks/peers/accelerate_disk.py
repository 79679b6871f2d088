"""accelerate's offloading, with every weight on disk. It cannot update them, so a step is a zo step's two forwards."""

import torch
from transformers import AutoModelForCausalLM

from atoll.data.order import SampleOrder
from peers.recipe import RunFolder, collate, make_parser, read_rows


@torch.no_grad()
def main() -> None:
    args = make_parser().parse_args()
    folder = RunFolder(args.out)
    rows = read_rows(args.rows)
    tokens = 0
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, device_map={"model": "disk", "lm_head": "disk"}, offload_folder=args.out
    ).eval()
    for step in range(1, args.steps + 1):
        own = [rows[index] for index in SampleOrder(len(rows), args.batch, 0).rows(step)]
        losses = [model(**collate(own), use_cache=False).loss.item() for _ in range(2)]
        tokens += sum(len(row["input_ids"]) for row in own)
        folder.step(step, loss=losses[0], tokens=tokens)


if __name__ == "__main__":
    main()
