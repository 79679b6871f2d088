"""`plan`, from options to a result."""

import re
from pathlib import Path
from typing import Any

from atoll.config.plan import PlanConfig
from atoll.core.errors import UserError
from atoll.core.owned_files import require_replaceable
from atoll.planning.adapters import planned_model
from atoll.planning.simulate.timeline import draw

_TIMELINE_OPENING = re.compile(rb"<svg [^>]*><rect [^>]*>(</rect>)?(<text [^>]*>[^<]* \(simulated\)</text>|</svg>)")


def run(config: PlanConfig) -> dict[str, Any]:
    if not config.model:
        raise UserError("Give --model: a hub name, a folder or a config.json. Only the config is read.")
    if config.requests:
        from atoll.planning.serving import plan_serving as plan
    else:
        from atoll.planning.training import plan_training as plan

    planned, shape = planned_model(config)
    result, panels = plan(planned, shape)
    if (path := Path(config.model).expanduser()).is_file() and path.name != "config.json":
        result["notes"].append("To run the command, give --model the model's folder or hub name.")
    if config.timeline:
        require_replaceable(Path(config.timeline).expanduser(), _TIMELINE_OPENING, "--timeline")
        try:
            Path(config.timeline).expanduser().write_text(draw(panels), "utf-8")
        except OSError as error:
            raise UserError(f"Cannot write --timeline {config.timeline}: {error.strerror}.") from None
    return {"model": config.model, "parameters": shape.parameters, **result}
