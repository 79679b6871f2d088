"""A plan as people read it."""

from typing import Any

from atoll.config.options import flag
from atoll.diagnose.report.units import count, duration, size

_PARTS = {
    "compute": "computing",
    "recompute": "recomputation",
    "tp": "tp's transfers",
    "cp": "cp's transfers",
    "ep": "ep's transfers",
    "gradients": "moving weights and gradients",
    "pipeline": "waiting between stages",
    "update": "the optimiser",
    "balance": "the balancing loss",
    "sync": "keeping islands together",
}
Plan = dict[str, Any]


def why(plans: list[Plan]) -> str:
    """Where the first one's time goes, and where others lose theirs."""
    best = plans[0]
    step_s = plans[0]["step_seconds"]
    parts = sorted(best["seconds"].items(), key=lambda part: -part[1])
    spent = ", ".join(f"{seconds / step_s:.0%} {_PARTS[name]}" for name, seconds in parts if seconds >= 0.005 * step_s)
    sentences = [f"A step of {_name(best)} is {spent}."]
    named = set[str]()
    for other in plans[1:]:
        if other["goodput"] < 0.98 * best["goodput"] and other["step_seconds"] < step_s:
            part = "faults"
            text = f"has shorter steps, but faults leave it a goodput of {other['goodput']:.0%}"
        else:
            part = max(other["seconds"], key=lambda name: other["seconds"][name] - best["seconds"].get(name, 0.0))
            text = f"spends {duration(other['seconds'][part] - best['seconds'].get(part, 0.0))} more on {_PARTS[part]}"
        if part not in named and len(named) < 2 and (part == "faults" or other["step_seconds"] > 1.001 * step_s):
            named.add(part)
            sentences.append(f"{_name(other)} {text}.")
    return " ".join(sentences)


def in_words(result: dict[str, Any]) -> str:
    plans = result["plans"]
    model = "{model}, {parameters:,} parameters, on {hardware}".format(**result)
    if "requests" in result:
        title = f"{model}: {count(result['requests'], 'request')} in {duration(result['trace_seconds'])}."
        rows = [
            ["layout", "replicas", "devices", "in time", "first token", "later token", "memory", "cost an hour"],
            *map(_serving_row, plans),
        ]
        remarks = ["The times are those that 90% of the requests stay within."]
    else:
        title = "{}: {steps:,} steps of {batch:,} rows of up to {seq_len:,} tokens.".format(model, **result)
        rows = [["layout", "devices", "step", "memory", "goodput", "days", "cost", "with"], *map(_training_row, plans)]
        best = plans[0]
        remarks = [f"Islands exchange {best['sync']}."] * bool(best["sync"])
        if best["faults_per_day"] >= 0.05 and best["checkpoint_every"] < result["steps"]:
            between = duration(86400 / best["faults_per_day"])
            every = best["checkpoint_every"]
            saving = f"{count(every, 'step')} ({duration(every * best['step_seconds'])})"
            remarks.append(f"An island is lost every {between}. Save every {saving}.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    remarks += [*result["notes"], "These figures are simulated."]
    return "\n\n".join([title, "\n".join(table), "\n".join([result["why"], *remarks]), plans[0]["command"]])


def _name(plan: Plan) -> str:
    if not plan["sync"]:
        return str(plan["layout"])
    return " + ".join(f"{each['count']} x ({each['options'].get('layout', 'dp=1')})" for each in plan["islands"])


def _training_row(plan: Plan) -> list[str]:
    options = plan["islands"][0]["options"]
    shown = {
        name: value
        for name, value in options.items()
        if name not in ("layout", "threads", "stages") and (name, value) != ("recompute", "none")
    }
    return [
        _name(plan),
        f"{plan['devices']:,}",
        duration(plan["step_seconds"]),
        size(plan["memory_bytes"]),
        f"{plan['goodput']:.0%}",
        "never"
        if plan["days"] is None
        else f"{plan['days']:,.{0 if plan['days'] >= 100 else 1 if plan['days'] >= 1 else 3}f}",
        _money(plan["cost"]),
        " ".join(f"{flag(name)} {value}" for name, value in shown.items()),
    ]


def _serving_row(plan: Plan) -> list[str]:
    counts = f"{plan['workers']:,}", f"{plan['devices']:,}", f"{plan['attainment']:.0%}"
    times = duration(plan["ttft_seconds"]), duration(plan["tpot_seconds"])
    return [plan["layout"], *counts, *times, size(plan["memory_bytes"]), _money(plan["cost_per_hour"])]


def _money(amount: float | None) -> str:
    return "" if amount is None else f"${amount:,.{0 if amount >= 100 else 2}f}"
