"""The settings that a server sends to a worker, and how a worker on another machine gets the model's files."""

import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import msgspec

from atoll.config.options import flag, make
from atoll.config.serve import SERVER_OPTIONS, EngineConfig, RolloutEngineConfig
from atoll.core.errors import ProtocolError, UserError
from atoll.core.files import cache_dir
from atoll.core.seeds import derive
from atoll.models.adapters import virtual_tokens
from atoll.models.loading import source
from atoll.net.files.fetcher import FileFetcher
from atoll.net.files.server import file_info
from atoll.net.messages import DECODER, FileInfo, FileOffer
from atoll.net.transport.channel import Channel, WireProtocol
from atoll.quantization import weights_file
from atoll.serving.pool.messages import PoolOffer
from atoll.serving.replica import Say
from atoll.serving.runner.lora import BUILT_IN_FILE
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.served_folder import resolve

SERVING = WireProtocol("serve", DECODER)
ROLLOUTS = WireProtocol("rl", DECODER)
_PICKLED_WEIGHTS = re.compile(r"pytorch_model[\w.-]*\.bin")
_RANK_OPTIONS = ("batch_tokens",)
_POOL_OPTIONS = (*_RANK_OPTIONS, "max_running", "prefix_cache", "speculate")


class WorkerJoinConfig(msgspec.Struct, frozen=True):
    options: dict[str, Any]
    rank: int
    """The worker's rank in the server's own replica, or 0 if the worker is a replica of its own."""
    plan: ServingPlan | None
    changes: bool
    """Whether a trainer will update the weights."""
    pool: PoolOffer | None = None


def describe_role(rank: int) -> str:
    return f"rank {rank}" if rank else "a replica"


def engine_options(config: EngineConfig) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in fields(EngineConfig)}


def join_settings(config: EngineConfig, rank: int, plan: ServingPlan | None) -> dict[str, Any]:
    names = SERVER_OPTIONS + _RANK_OPTIONS if rank else SERVER_OPTIONS
    options = {name: getattr(config, name) for name in names}
    return msgspec.to_builtins(WorkerJoinConfig(options, rank, plan if rank else None, config.changes))


def pool_join_settings(config: EngineConfig, pool: PoolOffer) -> dict[str, Any]:
    options = {name: getattr(config, name) for name in SERVER_OPTIONS + _POOL_OPTIONS}
    options["speculate"] = config.num_draft_tokens
    return msgspec.to_builtins(WorkerJoinConfig(options, 0, None, False, pool))


def read_join_settings(offer: FileOffer, own: EngineConfig) -> tuple[WorkerJoinConfig, EngineConfig]:
    """The server's options, with this machine's own choices for the rest."""
    try:
        join_config = msgspec.convert(offer.settings, WorkerJoinConfig)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"The server sent settings that make no sense here: {error}") from None
    shared = {name: value for name, value in join_config.options.items() if name in SERVER_OPTIONS + _POOL_OPTIONS}
    defaults = asdict(EngineConfig())
    for name, theirs in shared.items():
        ours = getattr(own, name)
        if ours not in (theirs, defaults[name]):
            raise UserError(f"{flag(name)} is {ours} here, but {theirs} on the server. A joiner needs only --join.")
    config_type = RolloutEngineConfig if join_config.changes else EngineConfig
    return join_config, make(config_type, engine_options(own) | shared)


def model_files(folder: Path) -> dict[str, Path]:
    weights = source.weight_files(folder)
    small = [p for p in sorted(folder.iterdir()) if source.SAFE_FILE.fullmatch(p.name) and p.suffix != ".safetensors"]
    adapter_files = [folder / virtual_tokens.FILE, folder / BUILT_IN_FILE]
    return {path.name: path for path in [*small, *weights, *adapter_files] if path.is_file()}


def obtain_model(
    own: EngineConfig, offer: FileOffer, dial: Callable[[], Channel], say: Say, leave_out: Collection[str] = ()
) -> Path:
    """The joiner's own copy if it names one, or else the server's files, without those to `leave_out`.

    Weights that the server has quantized are always its files, since calibration here could give other bits.
    """
    wanted = {name: info for name, info in offer.files.items() if name not in leave_out}
    if not own.model:
        if own.trust_remote_code or any(_PICKLED_WEIGHTS.fullmatch(name) for name in wanted):
            raise UserError(
                "A joiner takes neither code nor pickled weights from the server. Give --model its own copy."
            )
        return _fetch_model(wanted, dial, say)
    folder = resolve(own)
    ours = model_files(folder)
    takes_weights = weights_file.NAME in offer.files and weights_file.NAME not in ours
    for name in offer.files:
        if not name.endswith((".safetensors", ".bin", ".gguf", "config.json")):
            continue
        is_same = name in ours and file_info(ours[name]) == offer.files[name]
        if not (is_same or (takes_weights and name == weights_file.NAME)):
            raise UserError(f"{name} of --model {own.model} differs from the server's. Leave out --model.")
    if not takes_weights:
        return folder
    fetched = _fetch_model(wanted, dial, say)
    for path in folder.glob("*.py") if own.trust_remote_code else ():
        shutil.copyfile(path, fetched / path.name)
    return fetched


def _fetch_model(files: dict[str, FileInfo], dial: Callable[[], Channel], say: Say) -> Path:
    if refused := [name for name in files if not source.SAFE_FILE.fullmatch(name)]:
        raise ProtocolError(f"The server offers {refused[0]!r}, which is no part of a model.")
    digests = sorted((name, info.sha256) for name, info in files.items())
    folder = cache_dir("served") / f"{derive(repr(digests)):x}"
    FileFetcher(dial, lambda _, message, **__: say(message)).fetch(files, folder, ())
    return folder
