"""The entry point of `atoll plan`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from atoll.config.options import make
from atoll.config.plan import PlanConfig
from atoll.core.errors import UserError
from atoll.core.owned_files import require_replaceable
from atoll.models.gguf.locate import is_gguf
from atoll.planning.read_model import planned_model
from atoll.planning.simulate.timeline import draw_timeline

_QLORA_RANK = 16
_TIMELINE_OPENING = re.compile(rb"<svg [^>]*><rect [^>]*>(</rect>)?(<text [^>]*>[^<]* \(simulated\)</text>|</svg>)")


def run(config: PlanConfig) -> dict[str, Any]:
    if not config.model:
        raise UserError("Give --model: a hub name, a folder, a GGUF file or a config.json. Only the config is read.")
    if config.requests:
        from atoll.planning.serving import plan_serving as plan
    else:
        from atoll.planning.training import plan_training as plan

    planned, shape = planned_model(config)
    adds_lora = shape.quantized_itemsize and not (planned.lora or planned.requests)
    if adds_lora:
        planned = make(PlanConfig, asdict(planned) | {"lora": _QLORA_RANK})
    result, panels = plan(planned, shape)
    if adds_lora:
        result["notes"].append(f"Quantized weights are frozen, so the plan is for --lora {_QLORA_RANK}.")
    model = Path(config.model).expanduser()
    if model.is_file() and model.name != "config.json" and not is_gguf(model):
        result["notes"].append("To run the command, give --model the model's folder or hub name.")
    if config.timeline and not result["plans"]:
        result["notes"].append("No layout fits, so no --timeline is drawn.")
    elif config.timeline:
        timeline = Path(config.timeline).expanduser()
        require_replaceable(timeline, _TIMELINE_OPENING, "--timeline")
        try:
            timeline.write_text(draw_timeline(panels), "utf-8")
        except OSError as error:
            raise UserError(f"Cannot write --timeline {config.timeline}: {error.strerror}.") from None
    return {"model": config.model, "parameters": shape.num_parameters, **result}
