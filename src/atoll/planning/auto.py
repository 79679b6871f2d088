"""Replaces `--layout auto` with the planner's choice before a job starts."""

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
from atoll.training.executors.sharded.rank_info import rank_from_environment, with_launched_layout

E = TypeVar("E", bound=EngineConfig)
_BUILTIN_SEQ_LEN = 256


def resolve_training_layout(config: TrainConfig) -> TrainConfig:
    if not _wants_plan(config):
        return with_launched_layout(config)
    rank_info = rank_from_environment()
    if rank_info and rank_info.rank:
        # The first rank plans, and tells the others their parts.
        return replace(config, layout=f"dp={rank_info.size}", hardware=None)
    # In another process, since this one may have to fork, and must not have computed by then.
    request = json.dumps(asdict(config) | {"devices": rank_info and rank_info.size})
    # -P keeps the working folder off the import path, so that a user's file cannot hide a module.
    done = subprocess.run([sys.executable, "-P", "-m", __name__], input=request, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise AtollError("The planner failed. Give --layout yourself.")
    answer = json.loads(done.stdout)
    if "error" in answer:
        raise (UserError if answer["is_user_error"] else AtollError)(answer["error"])
    _say(answer["message"])
    return make(TrainConfig, asdict(config) | {"layout": None, "hardware": None} | answer["options"])


def resolve_serving_layout(config: E) -> E:
    if not _wants_plan(config):
        return config

    from atoll.planning.hardware.find import find_cluster, local_devices
    from atoll.planning.read_model import as_quantized, read_shape
    from atoll.planning.serving import best_layout
    from atoll.serving.served_folder import resolve

    # On a CPU, one process with all cores reads the weights once for all requests.
    if not config.hardware and local_devices(config, cpu_processes=1) == 1:
        _say("--layout auto: one process.")
        return replace(config, layout=None)
    shape = as_quantized(read_shape(str(resolve(config)), config.trust_remote_code), config)
    options = {name: getattr(config, name) for name in ("hardware", "device", "dtype", "threads", "memory")}
    group = find_cluster(make(PlanConfig, options), None).groups[0]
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
    """In the planner's own process: the options that replace `--layout auto`, and a message for the user."""
    from atoll.diagnose.report.units import duration, size
    from atoll.planning.commands import as_flags, pinned_options
    from atoll.planning.hardware.find import find_cluster, local_devices
    from atoll.planning.read_model import planned_model
    from atoll.planning.training import describe_shortfall, search_fleets
    from atoll.training.job import DEFAULT_MODEL
    from atoll.training.sync_options import OPTIONS

    is_launched = bool(values["devices"])
    islands = values["islands"]
    values |= {"model": values["model"] or DEFAULT_MODEL, "min_islands": None, "top": 3}
    if not values["data"]:
        values |= {"seq_len": values["seq_len"] or _BUILTIN_SEQ_LEN, "epochs": None, "steps": values["steps"] or 1}
    config = make(PlanConfig, values)
    if islands == 1:
        config = make(PlanConfig, values | dict.fromkeys(OPTIONS) | {"sync": "auto"})
    if not is_launched:
        # Without torchrun, only this machine's processes can be started.
        group = find_cluster(config, None).groups[0] if config.hardware else None
        num_local = min(group.devices, group.machine.devices) if group else local_devices(config)
        if num_local < 2 * islands:
            return {"options": {}, "message": "--layout auto: one process for each island."}
        config = replace(config, devices=num_local // islands * islands)
    config, shape = planned_model(config)
    _, run, fleets = search_fleets(config, shape, may_divide=False)
    fleet = fleets[0]
    if not fleet.tightest.fits:
        shortfall = describe_shortfall(fleet.tightest)
        if is_launched:
            raise UserError(f"No layout fits. The nearest is {shortfall}")
        return {"options": {}, "message": f"--layout auto: one process, which can train from disk. {shortfall}"}
    options = pinned_options(config, run.work, fleet.members[0])
    if options.get("recompute") == "none":
        del options["recompute"]  # train knows its memory better.
    expected = f"about {duration(fleet.seconds)} a step and {size(fleet.tightest.memory_bytes)} for each process"
    return {"options": options, "message": f"--layout auto: {as_flags(options)}, for {expected}."}


if __name__ == "__main__":
    try:
        with best_effort_stderr(), redirect_stdout(sys.stderr):
            reply = _choose(json.load(sys.stdin))
    except AtollError as error:
        reply = {"error": str(error), "is_user_error": isinstance(error, UserError)}
    print(json.dumps(reply))
