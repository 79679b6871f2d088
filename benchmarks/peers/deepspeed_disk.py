"""DeepSpeed's ZeRO-Infinity on a CPU, with weights and optimiser state on disk. It compiles kernels against libaio."""

import os

import deepspeed
import torch
from transformers import AutoModelForCausalLM

from atoll.data.order import SampleOrder
from peers.recipe import BETAS, CLIP, RunFolder, collate, lr_share, make_parser, read_rows


def main() -> None:
    parser = make_parser("--port")
    parser.add_argument("--lr", type=float, required=True)
    args = parser.parse_args()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(args.port))
    folder = RunFolder(args.out)
    rows = read_rows(args.rows)
    tokens = 0
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    largest = max(p.numel() for p in model.parameters())
    disk = {"device": "nvme", "nvme_path": str(args.out)}
    zero = {
        "stage": 3,
        "offload_optimizer": disk,
        "offload_param": disk | {"buffer_size": largest, "buffer_count": 8, "max_in_cpu": 0},
        "sub_group_size": largest,
        "reduce_bucket_size": largest,
        "stage3_prefetch_bucket_size": model.model.layers[0].mlp.up_proj.weight.numel(),
        "stage3_max_reuse_distance": 0,
    }
    adamw = {"type": "AdamW", "params": {"lr": args.lr, "betas": BETAS, "weight_decay": 0.0}}
    config = {"train_batch_size": args.batch, "gradient_clipping": CLIP, "optimizer": adamw, "zero_optimization": zero}
    engine, optimizer, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for step in range(1, args.steps + 1):
        optimizer.param_groups[0]["lr"] = args.lr * lr_share(step, args.steps)
        own = [rows[index] for index in SampleOrder(len(rows), args.batch, 0).rows(step)]
        engine.backward(loss := engine(**collate(own), use_cache=False).loss)
        engine.step()
        tokens += sum(len(row["input_ids"]) for row in own)
        folder.step(step, loss=loss.item(), tokens=tokens)


if __name__ == "__main__":
    main()
