"""From the options that concern syncing to a `SyncSettings`, or to the reason why they cannot work."""

import dataclasses
from collections.abc import Callable
from typing import Any

from atoll.codecs.sparse import UNQUANTISED
from atoll.config.options import flag
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.sync.presets import CODED, FEDERATED, PRESETS, SyncSettings

_OUTER = ("streaming", "eager", "co2")
OPTIONS: dict[str, tuple[str, Callable[[SyncSettings], bool]]] = {
    "sync_codec": ("codec", lambda c: c.steps_alone or c.kind in ("compressed", *FEDERATED)),
    "sync_every": ("every", lambda c: c.steps_alone or c.kind in FEDERATED),
    "sync_delay": ("delay", lambda c: c.kind in ("delta", "streaming")),
    "sync_rank": ("rank", lambda c: c.codec == "lowrank" or c.kind == "powersgd"),
    "sync_bits": ("bits", lambda c: c.codec in ("lowrank", "topk")),
    "sync_density": ("density", lambda c: c.codec in ("topk", "mask")),
    "sync_feedback": ("feedback", lambda c: c.kind in ("compressed", *_OUTER, *FEDERATED)),
    "sync_fragments": ("fragments", lambda c: c.kind == "streaming"),
    "outer_lr": ("outer_lr", lambda c: c.kind in (*_OUTER, "gossip", *FEDERATED)),
    "outer_momentum": ("outer_momentum", lambda c: c.kind in (*_OUTER, "gossip", "compressed")),
    "stragglers": ("stragglers", lambda c: c.kind in CODED),
    "burst": ("burst", lambda c: c.kind in CODED[1:]),
    "window": ("window", lambda c: c.kind in CODED[1:]),
    "grace": ("grace", lambda c: c.kind in CODED[1:]),
    "round_seconds": ("round_s", lambda c: c.kind == "fedfix"),
}
"""The field of a `SyncSettings` that each sets, and whether it means anything there."""
_CODEC_DEFAULTS: dict[str, dict[str, Any]] = {
    "lowrank": {"rank": 8, "bits": 4},
    "topk": {"density": 1 / 64, "bits": 2},
    "mask": {"density": 1 / 4},
}


def may_exchange(config: TrainConfig) -> bool:
    return config.islands > 1 or bool(config.listen or config.join) or config.sync not in ("auto", "exact")


def given(config: TrainConfig) -> dict[str, Any]:
    """The fields of a `SyncSettings` that the options set."""
    return {name: value for option, (name, _) in OPTIONS.items() if (value := getattr(config, option)) is not None}


def wanted_sync(config: TrainConfig) -> SyncSettings | None:
    """The preset that the config names, with its changes. None stands for auto."""
    preset = PRESETS.get(config.sync)
    changes = given(config)
    if preset and config.sync_codec not in (None, preset.codec):
        changes = _CODEC_DEFAULTS.get(changes["codec"], {}) | changes
    choice = preset and dataclasses.replace(preset, **changes)
    for option, (_, applies) in OPTIONS.items():
        if getattr(config, option) is not None and not (choice and applies(choice)):
            names = " or ".join(name for name, other in PRESETS.items() if applies(other))
            codec = ", or a --sync-codec that has it" * (option in ("sync_rank", "sync_bits", "sync_density"))
            raise UserError(f"{flag(option)} needs --sync {names}{codec}, not {config.sync}.")
    if config.site_weight != 1 and not config.is_federated:
        raise UserError(f"--site-weight needs a federated run, such as --sync fedcompass, not {config.sync}.")
    return choice and _checked(_completed(choice, changes))


def check_fleet(config: TrainConfig, num_runs: int) -> None:
    """On the island that starts a run, which alone knows how many it waits for."""
    choice = wanted_sync(config)
    count = config.first_islands
    if config.delay_profile and not (choice and choice.kind in CODED):
        raise UserError(f"--delay-profile needs --sync {' or '.join(CODED)}, not {config.sync}.")
    if not choice:
        return
    if choice.kind in ("fedfix", "fedcompass") and not config.steps:
        raise UserError(
            f"--sync {config.sync} ends rounds by the clock, so passes over the data give it no length. "
            "Give the number of rounds as --steps."
        )
    if num_runs > 1 and choice.kind not in ("exact", *CODED):
        raise UserError(f"--sweep needs exact gradients: --sync exact or {' or '.join(CODED)}, not {config.sync}.")
    if choice.spare_islands >= count:
        raise UserError(
            f"--sync {config.sync} with --stragglers {choice.stragglers} needs at least {choice.spare_islands + 1} "
            f"islands, and this run has {count}. Raise --islands or --min-islands, or lower --stragglers."
        )
    if choice.runs_needed > num_runs:
        raise UserError(
            f"--sync {config.sync} with --burst {choice.burst} and --window {choice.window} has {choice.runs_needed} "
            f"steps in flight, which must belong to different runs, and this command trains {num_runs}. "
            "Add runs with --sweep, as in --sweep lr=1e-4,3e-4, or use --sync coded."
        )


def _completed(choice: SyncSettings, changes: dict[str, Any]) -> SyncSettings:
    if choice.kind == "streaming" and "delay" not in changes:
        return dataclasses.replace(choice, delay=min(choice.delay, choice.every - 1))
    if choice.kind in ("eager", "co2"):
        return dataclasses.replace(choice, delay=choice.every)
    if choice.kind in CODED[1:] and "window" not in changes:
        return dataclasses.replace(choice, window=choice.burst + 1)
    return choice


def _checked(choice: SyncSettings) -> SyncSettings:
    if choice.kind == "streaming" and choice.delay >= choice.every:
        raise UserError(f"--sync-delay {choice.delay} must be less than --sync-every {choice.every}.")
    if choice.kind in CODED[1:] and choice.burst >= choice.window:
        raise UserError(f"--burst {choice.burst} must be less than --window {choice.window}.")
    if choice.kind in FEDERATED and choice.feedback not in ("none", "plain"):
        raise UserError(f"Federated sites take --sync-feedback plain. {choice.feedback} needs all in every round.")
    if choice.codec == "lowrank" and choice.bits == UNQUANTISED:
        raise UserError("Low-rank factors take --sync-bits 1, 2, 4 or 8.")
    return choice
