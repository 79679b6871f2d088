"""MeZO as its paper gives it, on a stock model: the weights move in place, and each move draws the direction anew."""

import torch
from transformers import AutoModelForCausalLM

from atoll.data.order import SampleOrder
from peers.recipe import RunFolder, collate, lr_share, make_parser, read_rows

EPSILON = 1e-3


@torch.inference_mode()
def main() -> None:
    parser = make_parser()
    parser.add_argument("--lr", type=float, required=True)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    rows = read_rows(args.rows)

    def move(seed: int, scale: float) -> None:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=scale)

    folder = RunFolder(args.out)
    order = SampleOrder(len(rows), args.batch, 0)
    tokens = 0
    for step in range(1, args.steps + 1):
        own = [rows[index] for index in order.rows(step)]
        losses = []
        for scale in (EPSILON, -2 * EPSILON):
            move(step, scale)
            losses.append(model(**collate(own), use_cache=False).loss.item())
        move(step, EPSILON)
        move(step, -args.lr * lr_share(step, args.steps) * (losses[0] - losses[1]) / (2 * EPSILON))
        tokens += sum(len(row["input_ids"]) for row in own)
        folder.step(step, loss=sum(losses) / 2, tokens=tokens)


if __name__ == "__main__":
    main()
