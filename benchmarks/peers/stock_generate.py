"""transformers' `generate` in padded batches. It prints what `atoll generate --json` does."""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    chats = [json.loads(line)["messages"] for line in args.prompts.read_text().splitlines()]
    model.generation_config.eos_token_id, outputs, began = None, [], time.perf_counter()
    for first in range(0, len(chats), args.batch):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(chats[first : first + args.batch], **options)
        rows = model.generate(**inputs, max_new_tokens=args.max_tokens, do_sample=False)
        outputs += [{"token_ids": row[-args.max_tokens :]} for row in rows.tolist()]
    print(json.dumps({"outputs": outputs, "seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    main()
