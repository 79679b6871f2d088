"""What the peers of the fault benchmark share: a stock model, the step's rows, and a line for each good step."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from atoll.data.order import SampleOrder
from peers.recipe import BETAS, CLIP, RunFolder, collate, read_rows

ISLANDS = 3


class Trainer:
    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        for flag in ("--model", "--rows", "--out"):
            parser.add_argument(flag, type=Path, required=True)
        for flag in ("--rank", "--batch"):
            parser.add_argument(flag, type=int, required=True)
        parser.add_argument("--addresses", type=lambda text: text.split(","), required=True)
        self.args = args = parser.parse_args()
        torch.set_num_threads(1)
        self.folder = RunFolder(args.out)
        self._rows = read_rows(args.rows)
        self._order = SampleOrder(len(self._rows), args.batch, 0)
        self.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, betas=BETAS, weight_decay=0.0, fused=True)

    def backward(self, module: torch.nn.Module, step: int, rank: int, size: int) -> float:
        self.optimizer.zero_grad()
        loss = module(
            **collate([self._rows[index] for index in self._order.rows(step)[rank::size]]), use_cache=False
        ).loss
        loss.backward()
        return loss.item()

    def commit(self, step: int, loss: float, islands: int) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.folder.step(step, loss=loss, islands=islands)

    def state(self) -> dict:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
