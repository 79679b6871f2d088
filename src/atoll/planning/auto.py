"""`--layout auto`: the planner's choice takes its place before a job starts."""

import json
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from typing import Any, TypeVar

from atoll.config.layout import is_auto
from atoll.config.options import make
from atoll.config.plan import PlanConfig
from atoll.config.serve import EngineConfig
from atoll.config.train import TrainConfig
from atoll.core.errors import AtollError, UserError
from atoll.core.output import best_effort_stderr
from atoll.core.text import printable
from atoll.training.executors.sharded.rank_info import launched, with_launched_layout

E = TypeVar("E", bound=EngineConfig)
_BUILTIN_ROW = 256


def settle_training(config: TrainConfig) -> TrainConfig:
    if not _wants_plan(config):
        return with_launched_layout(config)
    if (seat := launched()) and seat.rank:
        # The first process plans, and tells the others their parts.
        return replace(config, layout=f"dp={seat.size}", hardware=None)
    # In another process, since this one may have to fork, and must not have computed by then.
    asked = json.dumps(asdict(config) | {"devices": seat and seat.size})
    done = subprocess.run([sys.executable, "-m", __name__], input=asked, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise AtollError("The planner failed. Give --layout yourself.")
    if "error" in (answer := json.loads(done.stdout)):
        raise (UserError if answer["is_users"] else AtollError)(answer["error"])
    _say(answer["message"])
    return make(TrainConfig, asdict(config) | {"layout": None, "hardware": None} | answer["options"])


def settle_serving(config: E) -> E:
    if not _wants_plan(config):
        return config

    from atoll.planning.hardware.find import find_cluster, local_devices
    from atoll.planning.serving import best_layout
    from atoll.planning.shape import read_shape
    from atoll.serving.adapters import resolve

    # On a CPU, one process with all cores reads the weights once for all requests.
    if not config.hardware and local_devices(config.threads, cpu_processes=1) == 1:
        _say("--layout auto: one process.")
        return replace(config, layout=None)
    shape = read_shape(str(resolve(config)), config.trust_remote_code)
    asked = {name: getattr(config, name) for name in ("hardware", "dtype", "threads", "memory")}
    group = find_cluster(make(PlanConfig, asked), None).groups[0]
    degrees = best_layout(shape, group.machine, min(group.devices, group.machine.devices), config)
    _say(f"--layout auto: {degrees}.")
    return replace(config, layout=str(degrees), hardware=None)


def _wants_plan(config: TrainConfig | EngineConfig) -> bool:
    if config.hardware and not is_auto(config.layout):
        raise UserError("--hardware has no meaning without --layout auto. atoll plan takes it alone.")
    if is_auto(config.layout) and getattr(config, "join", None):
        raise UserError("--layout auto needs the model before it joins. Ask atoll plan, and give that --layout.")
    return is_auto(config.layout)


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _choose(values: dict[str, Any]) -> dict[str, Any]:
    from atoll.diagnose.report.units import duration, size
    from atoll.planning.adapters import planned_model
    from atoll.planning.commands import as_flags, pinned
    from atoll.planning.hardware.find import find_cluster, local_devices
    from atoll.planning.training import search, shortfall
    from atoll.training.job import DEFAULT_MODEL
    from atoll.training.sync_options import OPTIONS

    is_launched = bool(values["devices"])
    islands = values["islands"]
    values |= {"model": values["model"] or DEFAULT_MODEL, "min_islands": None, "top": 3}
    if not values["data"]:
        values |= {"seq_len": values["seq_len"] or _BUILTIN_ROW, "epochs": None, "steps": values["steps"] or 1}
    is_undivided = (config := make(PlanConfig, values)).sweep or config.is_federated
    if islands == 1:
        config = make(PlanConfig, values | dict.fromkeys(OPTIONS) | {"sync": "auto"})
    if not is_launched:
        # Without torchrun, only this machine's processes can be started.
        group = find_cluster(config, None).groups[0] if config.hardware else None
        here = min(group.devices, group.machine.devices) if group else local_devices(config.threads)
        if here < 2 * islands or is_undivided:
            return {"options": {}, "message": "--layout auto: one process for each island."}
        config = replace(config, devices=here // islands * islands)
    config, shape = planned_model(config)
    _, load, (fleet, *_) = search(config, shape, may_divide=False)
    if not fleet.tightest.fits:
        if is_launched:
            raise UserError(f"No layout fits. The nearest is {shortfall(fleet.tightest)}")
        return {
            "options": {},
            "message": f"--layout auto: one process, which can train from disk. {shortfall(fleet.tightest)}",
        }
    options = pinned(config, load.work, fleet.members[0])
    if options.get("recompute") == "none":
        del options["recompute"]  # train knows its memory better.
    expected = f"about {duration(fleet.seconds)} a step and {size(fleet.tightest.memory_bytes)} for each process"
    return {"options": options, "message": f"--layout auto: {as_flags(options)}, for {expected}."}


if __name__ == "__main__":
    try:
        with best_effort_stderr(), redirect_stdout(sys.stderr):
            found = _choose(json.load(sys.stdin))
    except AtollError as error:
        found = {"error": str(error), "is_users": isinstance(error, UserError)}
    print(json.dumps(found))
