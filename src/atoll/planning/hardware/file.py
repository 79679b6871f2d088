"""Reads the TOML file of machines that `--hardware` names."""

import difflib
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from atoll.config.layout import MAX_PROCESSES
from atoll.config.options import Size, read_toml, size_bytes
from atoll.core.errors import UserError
from atoll.planning.hardware.machines import (
    CARDS,
    DAY_S,
    GB,
    GBIT,
    Cluster,
    DeviceSpec,
    Machine,
    MachineGroup,
    NetworkLink,
    card_name,
)
from atoll.planning.hardware.probed import read_probe

_MAX_BYTES = 1 << 20
_MAX_KINDS = 64
_NUMBER = r"([0-9]{0,15}\.?[0-9]{1,15}) ?"
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}


def _as_rate(value: Any) -> float:
    """Only the case tells Gb/s from GB/s, so gb/s is refused."""
    if match := re.fullmatch(_NUMBER + r"([kmgt]?)(bit/s|bit|b/s|bps)", str(value).strip(), re.IGNORECASE):
        number, prefix, unit = match.groups()
        if unit in ("B/s", "Bps"):
            return float(number) * _PREFIXES[prefix.lower()]
        if unit.lower().startswith("bit") or unit == "bps" or (unit == "b/s" and prefix not in "mgt"):
            return float(number) * _PREFIXES[prefix.lower()] / 8
    raise ValueError('give a bandwidth in bits or in bytes, such as "400 Gbit/s" or "50 GB/s"')


def _as_seconds(value: Any) -> float:
    match = re.fullmatch(_NUMBER + f"({'|'.join(_SECONDS)})", str(value).strip().lower())
    if not match:
        raise ValueError('give a time such as "20 ms" or "2 min"')
    return float(match[1]) * _SECONDS[match[2]]


def _one_line(name: str) -> str:
    if not name.isprintable():
        raise ValueError("give one line of printable text")
    return name


_Rate = Annotated[float, BeforeValidator(_as_rate), Field(ge=1, le=1e18)]
_Seconds = Annotated[float, BeforeValidator(_as_seconds), Field(le=1e7)]
_Name = Annotated[str, Field(min_length=1, max_length=80), AfterValidator(_one_line)]
_Count = Annotated[int, Field(gt=0, le=MAX_PROCESSES, strict=True)]
_Tflops = Annotated[float, Field(ge=1e-6, le=1e6)]


class _MachineTable(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    card: _Name | None = None
    probe: Annotated[str, Field(min_length=1)] | None = None
    name: _Name | None = None
    count: _Count = 1
    devices: _Count | None = None
    memory: Size | None = None
    tflops: _Tflops | None = None
    float32_tflops: _Tflops | None = None
    memory_bandwidth: _Rate | None = None
    link: _Rate | None = None
    network: _Rate | None = None
    socket: _Rate | None = None
    latency: _Seconds | None = None
    price: Annotated[float, Field(ge=0, le=1e6)] | None = None
    site: _Name | None = None
    days_between_faults: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None
    restart: _Seconds | None = None
    disk: _Rate | None = None
    host_memory: Size | None = None


class _HardwareFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    topology: Annotated[Literal["fat-tree", "rail-only"], BeforeValidator(lambda x: str(x).lower())] = "fat-tree"
    between_sites: _Rate = GBIT
    site_latency: _Seconds = 0.02
    machines: Annotated[list[_MachineTable], Field(min_length=1, max_length=_MAX_KINDS)]


def read_hardware(path: Path, dtype: str) -> Cluster:
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is larger than {_MAX_BYTES // 2**20} MB, too large for a description of hardware.")
    values = read_toml(path)
    if "machines" not in values:
        values["machines"] = {key: values.pop(key) for key in _MachineTable.model_fields if key in values}
    kinds = values["machines"] if isinstance(values["machines"], list) else [values["machines"]]
    try:
        found = _HardwareFile.model_validate(values | {"machines": [_normalize_keys(path, kind) for kind in kinds]})
    except ValidationError as error:
        raise UserError(f"{path}: {_explain(error)}") from None
    groups = []
    for kind in found.machines:
        machine = _with_overrides(_base_machine(path, kind, dtype), kind)
        groups.append(MachineGroup(machine, kind.count * machine.devices))
    return Cluster(tuple(groups), found.topology == "rail-only", NetworkLink(found.between_sites, found.site_latency))


def _normalize_keys(path: Path, table: Any) -> Any:
    if not isinstance(table, dict):
        raise UserError(f"{path}: machines must be tables, each under [[machines]]. Give their number as count.")
    normalized = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(normalized) < len(table):
        raise UserError(f"{path} gives one key twice, in different spellings.")
    return normalized


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    key = str(first["loc"][-1])[:80]
    if first["type"] != "extra_forbidden":
        reason = first["msg"].removeprefix("Value error, ")
        return f"{key} cannot be {str(first['input'])[:80]!r}. {reason[0].upper()}{reason[1:]}."
    if key in _HardwareFile.model_fields or key in _MachineTable.model_fields:
        return f"{key} belongs {'above the first' if key in _HardwareFile.model_fields else 'under'} [[machines]]."
    known = [*_HardwareFile.model_fields, *_MachineTable.model_fields]
    close = difflib.get_close_matches(key, known, n=1)
    return f"there is no key {key}. " + (f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}.")


def _base_machine(path: Path, kind: _MachineTable, dtype: str) -> Machine:
    rates = {"tflops": kind.tflops, "float32_tflops": kind.float32_tflops}
    rates["memory_gb_per_s"] = kind.memory_bandwidth and kind.memory_bandwidth / GB
    if kind.probe:
        if kind.card or any(rates.values()):
            raise UserError(f"{path}: a machine with a probe has its rates from that. Leave out card and the rates.")
        return read_probe(path.parent / Path(kind.probe).expanduser(), dtype).groups[0].machine
    if kind.card and not card_name(kind.card):
        raise UserError(f"{path}: there is no card {kind.card}. Give one of {', '.join(CARDS)}, or the card's figures.")
    if name := card_name(kind.card or ""):
        given: dict[str, Any] = {key: value for key, value in rates.items() if value}
        return replace(CARDS[name], **given).machine(name, dtype)
    if not (kind.tflops and kind.memory and kind.memory_bandwidth):
        raise UserError(f"{path}: a machine needs a card, a probe, or all of memory, tflops and memory_bandwidth.")
    if dtype == "float32" and not kind.float32_tflops:
        raise UserError(f"{path}: --dtype float32 needs the machine's float32_tflops.")
    card = DeviceSpec(
        memory_gb=0,  # An override sets it.
        tflops=kind.tflops,
        float32_tflops=kind.float32_tflops or 0,
        memory_gb_per_s=kind.memory_bandwidth / GB,
        price=0,
        efficiency=0.75,
        attention_efficiency=0.5,
        devices=1,
    )
    return card.machine("device", dtype)


def _with_overrides(machine: Machine, kind: _MachineTable) -> Machine:
    latency_s = machine.inter_node.latency_s if kind.latency is None else kind.latency
    changes: dict[str, Any] = {
        **kind.model_dump(include={"name", "devices", "price"}),
        "site": kind.site and kind.site.strip().lower(),
        "memory_bytes": size_bytes(kind.memory),
        "intra_node": kind.link and replace(machine.intra_node, bytes_per_s=kind.link),
        "inter_node": NetworkLink(kind.network or machine.inter_node.bytes_per_s, latency_s),
        "mtbf_s": kind.days_between_faults and kind.days_between_faults * DAY_S,
        "socket_bytes_per_s": kind.socket,
        "restart_s": kind.restart,
        "disk_bytes_per_s": kind.disk,
        "host_bytes": size_bytes(kind.host_memory),
    }
    return replace(machine, **{key: value for key, value in changes.items() if value is not None})
