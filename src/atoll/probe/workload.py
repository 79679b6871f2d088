"""What training `--model` would ask of the probed machines, by the rules that a run itself follows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from atoll.config.train import TrainConfig
from atoll.core.flat_index import FlatIndex
from atoll.core.units import bit_rate, duration, scaled
from atoll.diagnose.probe_results import MAX_SECONDS, Hardware, MemoryNeed, ModelFit, ProbeResult, Recommendation
from atoll.models.loading import source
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
from atoll.training.optim.matrices import state_size, update_bytes

_LORA_RANK = 16


@dataclass(frozen=True)
class _TrainedModel:
    """The model on the meta device, with its LoRA adapters if the config has any."""

    config: TrainConfig
    model: Any
    exported_bytes: int

    @classmethod
    def build(cls, config: TrainConfig, model_config: Any) -> "_TrainedModel":
        model = source.empty_model(model_config, config.trust_remote_code)
        exported_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
        add_adapters = adapters(config)
        if add_adapters:
            model = add_adapters(model)
        return cls(config, model, exported_bytes)


class ProbeWorkload:
    def __init__(self, config: TrainConfig) -> None:
        """It reads no weights. A mistake shows here, before anybody waits."""
        inputs = open_inputs(config, weights=False)
        config = with_adapter_options(config, inputs.folder)
        self._config = config
        self._model_config = inputs.model_config
        self._trained = _TrainedModel.build(config, inputs.model_config)
        self._max_length = inputs.reading.seq_len
        self._mean_length = inputs.reading.seq_len
        if config.data:
            if not config.seq_len:
                inputs = inputs.with_whole_chats(config.data)
            lengths = inputs.read(config.data).lengths
            self._max_length = int(lengths.max())
            self._mean_length = round(float(lengths.mean()))

    def fit(self, result: ProbeResult) -> tuple[ModelFit | None, list[Recommendation]]:
        if not result.usable:
            return None, []
        needs = self._needs(self._trained, result)
        sizing = self._plan_sizes(self._trained, next(iter(result.usable.values())), result)
        advice = list(self._advise_on_memory(needs, result))
        fit = ModelFit(sizing.parameters, sizing.trainable, needs)
        link = _worst_link(result)
        if link:
            step_s, exact, recommendation = self._advise_on_sync(result, sizing, link)
            fit = ModelFit(sizing.parameters, sizing.trainable, needs, step_s, "exact" if exact else "compressed")
            advice.append(recommendation)
        return fit, advice

    def _plan_sizes(self, trained: _TrainedModel, hardware: Hardware, result: ProbeResult) -> Sizing:
        config = trained.config
        in_16_bits = hardware.compute.half_precision_flops if config.dtype == "auto" else config.dtype != "float32"
        optimizer = make_optimizer(config)
        return plan_sizes(
            trained.model,
            # Sizing asks only whether it is a CPU, and this machine may lack the other's kind.
            torch.device("cpu" if hardware.compute.device == "cpu" else "meta"),
            torch.bfloat16 if in_16_bits else torch.float32,
            free_bytes=hardware.free_memory_bytes,
            longest_sample=self._max_length,
            num_state_tensors=state_size(optimizer, trained.model),
            update_bytes=update_bytes(optimizer, trained.model, hardware.compute.device == "cpu"),
            copies=1 if len(result.usable) > 1 else 0,
            saves_memory=optimizer.saves_memory,
            micro_tokens=config.micro_tokens,
            recompute=config.recompute,
        )

    def _needs(self, trained: _TrainedModel, result: ProbeResult) -> list[MemoryNeed]:
        # An old checkpoint is deleted only once the new one is whole.
        num_checkpoints = trained.config.keep_checkpoints + 1
        needs = []
        for name, hardware in result.usable.items():
            sizing = self._plan_sizes(trained, hardware, result)
            # Free memory was read with torch loaded, as a run reads it, and on an accelerator holds none of Python.
            memory_bytes = sizing.memory_bytes - RUNTIME_BYTES
            disk_bytes = num_checkpoints * sizing.checkpoint_bytes + trained.exported_bytes
            needs.append(MemoryNeed(name, memory_bytes, disk_bytes, sizing.recompute))
        return needs

    def _advise_on_memory(self, needs: list[MemoryNeed], result: ProbeResult) -> Iterator[Recommendation]:
        usable = result.usable
        unmet = [need for need in needs if _describe_shortfall(need, usable[need.island])]
        if not unmet:
            memory = max(need.memory_bytes for need in needs)
            disk = max(need.disk_bytes for need in needs)
            reason = (
                f"The model fits: sequences of up to {self._max_length:,} tokens need {_describe_need(memory, disk)}."
            )
            yield Recommendation("model", [], None, reason)
            return
        lora_needs = {}
        if not self._config.lora:
            adapted = _TrainedModel.build(replace(self._config, lora=_LORA_RANK), self._model_config)
            lora_needs = {need.island: need for need in self._needs(adapted, result)}
        for need in unmet:
            hardware = usable[need.island]
            lora_need = lora_needs.get(need.island)
            flags = None
            reason = f"The model does not fit: it needs {_describe_shortfall(need, hardware)}."
            if lora_need and _describe_shortfall(lora_need, hardware):
                reason += f" Even with --lora {_LORA_RANK}, it needs {_describe_shortfall(lora_need, hardware)}."
            elif lora_need:
                flags = f"--lora {_LORA_RANK}"
                reason += f" Adapters need {_describe_need(lora_need.memory_bytes, lora_need.disk_bytes)}."
            yield Recommendation("model", [need.island], flags, reason)

    def _advise_on_sync(
        self, result: ProbeResult, sizing: Sizing, link: LinkSpeed
    ) -> tuple[float, bool, Recommendation]:
        """The seconds of a step, whether `--sync auto` would keep exact gradients, and the advice."""
        config = self._config
        num_islands = len(result.usable)
        tokens = config.batch * self._mean_length
        # Two FLOPs for each weight forward, two backward, and two more for those that are trained.
        step_flops = tokens * (4 * sizing.parameters + 2 * sizing.trainable)
        fleet_flops = sum(hardware.compute.flops(config.dtype) for hardware in result.usable.values())
        step_s = min(step_flops / fleet_flops, MAX_SECONDS)
        # Gradients travel during the last micro-batch's backward pass only.
        overlap_s = 2 / 3 * step_s * min(1.0, sizing.micro_tokens * num_islands / tokens)
        layout = FlatIndex(
            {name: tuple(p.shape) for name, p in self._trained.model.named_parameters() if p.requires_grad}
        )
        hardware = result.usable.get(result.islands[0].name)
        empty = torch.empty(0, device=hardware.compute.device if hardware else "cpu")
        codec_costs = measure_codecs(SoloLink(), Replica(layout, empty, empty, {}))
        auto = AutoSync(layout, num_islands, codec_costs, link)
        auto.observe(StepTiming(step_s, overlap_s, 0.0))
        exact = auto.choose()[0] == EXACT
        sending_s = 8 * layout.size * (1 - 1 / num_islands) / link.bytes_per_s
        prediction = "It should keep exact gradients" if exact else "It will probably compress"
        reason = (
            f"{prediction}: exact gradients take "
            f"{duration(sending_s)} at {bit_rate(link.bytes_per_s)}, the slowest link's rate, and a step of {tokens:,} "
            f"tokens computes for about {duration(step_s)} if all of it runs as fast as the matmuls did."
            " Gradients travel during backward."
        )
        return step_s, exact, Recommendation("sync", [], "--sync auto", reason)


def _worst_link(result: ProbeResult) -> LinkSpeed | None:
    """The lowest rate and the highest latency among the links that were timed."""
    timed = [link for link in result.usable_links if link.bytes_per_s]
    if not timed:
        return None
    bytes_per_s = min(link.bytes_per_s or 0 for link in timed)
    latency_s = max(link.round_trip_s or 0 for link in timed) / 2
    return LinkSpeed(bytes_per_s, latency_s, 1.0)


def _describe_need(memory_bytes: int, disk_bytes: int) -> str:
    return f"about {scaled(memory_bytes, 'B')} of memory and {scaled(disk_bytes, 'B')} of disk"


def _describe_shortfall(need: MemoryNeed, hardware: Hardware) -> str:
    """It is empty if the need is met."""
    resources = (
        ("memory", need.memory_bytes, hardware.free_memory_bytes),
        ("disk", need.disk_bytes, hardware.disk.free_bytes),
    )
    return ", and ".join(
        f"about {scaled(wanted, 'B')} of {what}, with {scaled(free, 'B')} free"
        for what, wanted, free in resources
        if wanted > free
    )
