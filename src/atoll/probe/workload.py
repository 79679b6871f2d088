"""What training `--model` would ask of the probed machines, by the rules that a run itself follows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from atoll.config.train import TrainConfig
from atoll.core.flat_index import FlatIndex
from atoll.core.units import bit_rate, duration, scaled
from atoll.diagnose.probe_results import Hardware, MemoryNeed, ModelFit, ProbeResult, Recommendation
from atoll.models import source
from atoll.net.collectives.link import SoloLink
from atoll.sync.auto import AutoSync, LinkSpeed
from atoll.sync.base import Replica
from atoll.sync.measure import measure_codecs
from atoll.sync.presets import EXACT
from atoll.sync.reports import StepTiming
from atoll.training.adapter_options import adapters, with_adapter_options
from atoll.training.job import open_inputs
from atoll.training.memory.sizing import RUNTIME_BYTES, Sizing, plan_sizes
from atoll.training.optim.base import make_optimizer

_LORA_RANK = 16


@dataclass(frozen=True)
class _Variant:
    """The model, trained whole or through adapters."""

    config: TrainConfig
    model: Any
    exported_bytes: int

    @classmethod
    def of(cls, config: TrainConfig, model_config: Any) -> "_Variant":
        model = source.empty_model(model_config, config.trust_remote_code)
        exported_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
        return cls(config, lora(model) if (lora := adapters(config)) else model, exported_bytes)


class ProbeWorkload:
    def __init__(self, config: TrainConfig) -> None:
        """It reads no weights. A mistake shows here, before anybody waits."""
        inputs = open_inputs(config, weights=False)
        config = with_adapter_options(config, inputs.folder)
        self._config = config
        self._model_config = inputs.model_config
        self._asked = _Variant.of(config, inputs.model_config)
        self._longest_row = self._mean_row = inputs.reading.seq_len
        if config.data:
            if not config.seq_len:
                inputs = inputs.with_whole_chats(config.data)
            lengths = inputs.read(config.data).lengths
            self._longest_row = int(lengths.max())
            self._mean_row = round(float(lengths.mean()))

    def fit(self, result: ProbeResult) -> tuple[ModelFit | None, list[Recommendation]]:
        if not result.usable:
            return None, []
        variant = self._asked
        needs = self._needs(self._asked, result)
        sizing = self._size(variant, next(iter(result.usable.values())), result)
        advice = list(self._room(needs, result))
        fit = ModelFit(sizing.parameters, sizing.trainable, needs)
        if rated := [link for link in result.usable_links if link.bytes_per_s]:
            slowest = min(link.bytes_per_s or 0 for link in rated)
            link = LinkSpeed(slowest, max(link.round_trip_s or 0 for link in rated) / 2, 1.0)
            step_s, exact, recommendation = self._sync(result, sizing, link)
            fit = ModelFit(sizing.parameters, sizing.trainable, needs, step_s, "exact" if exact else "compressed")
            advice.append(recommendation)
        return fit, advice

    def _size(self, variant: _Variant, own: Hardware, result: ProbeResult) -> Sizing:
        config = variant.config
        in_bfloat16 = config.dtype == "bfloat16" or (config.dtype == "auto" and own.compute.bfloat16_flops)
        return plan_sizes(
            variant.model,
            # Sizing asks only whether it is a CPU, and this machine may lack the other's kind.
            torch.device("cpu" if own.compute.device == "cpu" else "meta"),
            torch.bfloat16 if in_bfloat16 else torch.float32,
            free_bytes=own.free_memory_bytes,
            longest_row=self._longest_row,
            moments=len(make_optimizer(config).state_names),
            copies=int(len(result.usable) > 1),
            micro_tokens=config.micro_tokens,
            recompute=config.recompute,
        )

    def _needs(self, variant: _Variant, result: ProbeResult) -> list[MemoryNeed]:
        sizes = {name: self._size(variant, own, result) for name, own in result.usable.items()}
        # An old checkpoint is deleted only once the new one is whole.
        kept = variant.config.keep_checkpoints + 1
        disk = {name: kept * size.checkpoint_bytes + variant.exported_bytes for name, size in sizes.items()}
        # Free memory was read with torch loaded, as a run reads it, and on an accelerator holds none of Python.
        return [MemoryNeed(name, s.memory_bytes - RUNTIME_BYTES, disk[name], s.recompute) for name, s in sizes.items()]

    def _room(self, needs: list[MemoryNeed], result: ProbeResult) -> Iterator[Recommendation]:
        usable = result.usable
        if not (short := [need for need in needs if _lack(need, usable[need.island])]):
            memory = max(need.memory_bytes for need in needs)
            disk = max(need.disk_bytes for need in needs)
            reason = f"The model fits: rows of up to {self._longest_row:,} tokens need {_both(memory, disk)}."
            yield Recommendation("model", [], None, reason)
            return
        lighter = {}
        if not self._config.lora:
            adapted = _Variant.of(replace(self._config, lora=_LORA_RANK), self._model_config)
            lighter = {need.island: need for need in self._needs(adapted, result)}
        for need in short:
            own = usable[need.island]
            light = lighter.get(need.island)
            flags = None
            reason = f"The model does not fit: it needs {_lack(need, own)}."
            if light and _lack(light, own):
                reason += f" Even with --lora {_LORA_RANK}, it needs {_lack(light, own)}."
            elif light:
                flags = f"--lora {_LORA_RANK}"
                reason += f" Adapters need {_both(light.memory_bytes, light.disk_bytes)}."
            yield Recommendation("model", [need.island], flags, reason)

    def _sync(self, result: ProbeResult, sizing: Sizing, link: LinkSpeed) -> tuple[float, bool, Recommendation]:
        config = self._config
        count = len(result.usable)
        tokens = config.batch * self._mean_row
        # Two operations for each weight forward, two backward, and two more for those that are trained.
        operations = tokens * (4 * sizing.parameters + 2 * sizing.trainable)
        step_s = min(operations / sum(own.compute.flops(config.dtype) for own in result.usable.values()), 1e9)
        # Gradients travel during the last pass's backward only.
        overlap_s = 2 / 3 * step_s * min(1.0, sizing.micro_tokens * count / tokens)
        layout = FlatIndex(
            {name: tuple(p.shape) for name, p in self._asked.model.named_parameters() if p.requires_grad}
        )
        own = result.usable.get(result.islands[0].name)
        empty = torch.empty(0, device=own.compute.device if own else "cpu")
        auto = AutoSync(layout, count, measure_codecs(SoloLink(), Replica(layout, empty, empty, {})), link)
        auto.observe(StepTiming(step_s, overlap_s, 0.0))
        exact = auto.choose()[0] == EXACT
        sending_s = 8 * layout.size * (1 - 1 / count) / link.bytes_per_s
        reason = (
            f"{'It should keep exact gradients' if exact else 'It will probably compress'}: exact gradients take "
            f"{duration(sending_s)} at {bit_rate(link.bytes_per_s)}, the slowest link's rate, and a step of {tokens:,} "
            f"tokens computes for about {duration(step_s)} if all of it runs as fast as the products did."
            " Gradients travel during backward."
        )
        return step_s, exact, Recommendation("sync", [], "--sync auto", reason)


def _both(memory_bytes: int, disk_bytes: int) -> str:
    return f"about {scaled(memory_bytes, 'B')} of memory and {scaled(disk_bytes, 'B')} of disk"


def _lack(need: MemoryNeed, own: Hardware) -> str:
    pairs = (("memory", need.memory_bytes, own.free_memory_bytes), ("disk", need.disk_bytes, own.disk.free_bytes))
    return ", and ".join(
        f"about {scaled(wanted, 'B')} of {what}, with {scaled(free, 'B')} free"
        for what, wanted, free in pairs
        if wanted > free
    )
