"""Formats the result of `plan` as text."""

from collections import Counter
from typing import Any

from atoll.config.options import flag
from atoll.diagnose.report.units import count, duration, size
from atoll.diagnose.stages import part_in_words

_PARTS = {
    "compute": "computing",
    "recompute": "recomputation",
    "tp": "tp's transfers",
    "cp": "cp's transfers",
    "ep": "ep's transfers",
    "gradients": "moving weights and gradients",
    "pipeline": "the pipeline bubble",
    "activations": "waiting for activations",
    "update": "the optimizer step",
    "balance": "the load-balancing loss",
    "sync": "synchronizing islands",
}
_TRAINING_HEADER = ["layout", "devices", "step", "memory", "goodput", "days", "cost", "with"]
_SERVING_HEADER = ["layout", "replicas", "devices", "in time", "TTFT", "TPOT", "memory", "cost an hour"]

_KINDS = {"pool": "a pool", "replicas": "replicas", "one_machine": "one machine"}
_MAX_STAGES = 8

Plan = dict[str, Any]


def explain_ranking(plans: list[Plan]) -> str:
    """Where the first plan's time goes, and where up to two others lose theirs."""
    best = plans[0]
    step_s = best["step_seconds"]
    spent = _spent_on(best["seconds"], step_s)
    by_cause: dict[str, str] = {}
    for other in plans[1:]:
        if other["goodput"] < 0.98 * best["goodput"] and other["step_seconds"] < step_s:
            sentence = f"{_name(other)} has shorter steps, but faults leave it a goodput of {other['goodput']:.0%}."
            by_cause.setdefault("faults", sentence)
        elif other["step_seconds"] > 1.001 * step_s:
            extra_s = {name: seconds - best["seconds"].get(name, 0.0) for name, seconds in other["seconds"].items()}
            part = max(extra_s, key=extra_s.__getitem__)
            by_cause.setdefault(part, f"{_name(other)} spends {duration(extra_s[part])} more on {_PARTS[part]}.")
    return " ".join([f"A step of {_name(best)} is {spent}.", *list(by_cause.values())[:2]])


def format_plan(result: dict[str, Any]) -> str:
    plans = result["plans"]
    if "requests" in result:
        workload = f"{count(result['requests'], 'request')} in {duration(result['trace_seconds'])}"
        rows = [_SERVING_HEADER, *map(_serving_row, plans)]
        remarks = ["The times are those that 90% of the requests stay within."]
    else:
        workload = f"{result['steps']:,} steps of {result['batch']:,} samples of up to {result['seq_len']:,} tokens"
        rows = [_TRAINING_HEADER, *map(_training_row, plans)]
        remarks = _training_remarks(plans[0], result["steps"]) if plans else []
    title = f"{result['model']}, {result['parameters']:,} parameters, on {result['hardware']}: {workload}."
    if plans:
        explanation = "\n".join([result["why"], *remarks, *result["notes"], "These figures are simulated."])
        paragraphs = [title, _table(rows), explanation, plans[0]["command"]]
    else:
        paragraphs = [title, "\n".join([result["why"], *result["notes"]])]
    if result["comparison"]:
        paragraphs.append(format_comparison(result["comparison"]))
    return "\n\n".join(paragraphs)


def format_comparison(comparison: dict[str, Any]) -> str:
    """The verdict, a table of the options, the pool's stages, and the commands of each option that can run."""
    options = comparison["options"]
    possible = [option for option in options if option["seconds"] is not None]
    is_serving = "prompt_tokens" in comparison
    rows = [["", "request", "TTFT", "TPOT", "how"] if is_serving else ["", "step", "tokens/s", "how"]]
    for option in options:
        if option["seconds"] is None:
            figures = ["-"] * (len(rows[0]) - 2)
        elif is_serving:
            figures = [duration(option[key]) for key in ("seconds", "ttft_seconds", "tpot_seconds")]
        else:
            figures = [duration(option["seconds"]), _rate(option["tokens_per_second"])]
        rows.append([_KINDS[option["kind"]], *figures, _how(option)])
    paragraphs = [_verdict(comparison, possible), _table(rows)]
    paragraphs += [_pool_in_words(option) for option in possible if option["kind"] == "pool"]
    paragraphs += [f"For {_KINDS[option['kind']]}:\n{option['command']}" for option in possible]
    return "\n\n".join(paragraphs)


def _verdict(comparison: dict[str, Any], possible: list[Plan]) -> str:
    if not possible:
        return f"On {comparison['hardware']}, neither a pool, replicas nor one machine can run this job."
    best, *others = possible
    text = f"On {comparison['hardware']}, the fastest of a pool, replicas and one machine is {_KINDS[best['kind']]}"
    slower = [other for other in others if other["seconds"] > 1.05 * best["seconds"]]
    if slower:
        text += f", {slower[0]['seconds'] / best['seconds']:,.1f} times as fast as {_KINDS[slower[0]['kind']]}"
    text += ". These are estimates"
    if "prompt_tokens" not in comparison:
        return f"{text}, without faults."
    request = f"{count(comparison['prompt_tokens'], 'prompt token')} and {comparison['output_tokens']:,} new ones"
    return f"{text} for one request of {request}, without speculative decoding."


def _how(option: Plan) -> str:
    if option["seconds"] is None:
        return f"not possible: {option['reason']}"
    if option["kind"] == "pool":
        words = [count(len(option["stages"]), "stage"), f"activations as {option['codec']}"]
    elif option["kind"] == "one_machine":
        words = [option["machine"]]
    elif "sync" in option:
        words = [f"{option['replicas']:,} islands that exchange {option['sync']}"]
    else:
        words = [f"{option['replicas']:,} that serve side by side"]
    return ", ".join([*words, "offloading" if option["offloads"] else "in memory"])


def _pool_in_words(pool: Plan) -> str:
    lines = ["The pool's stages:"]
    for index, stage in enumerate(pool["stages"][:_MAX_STAGES]):
        first, end = stage["blocks"]
        holders = " and ".join(f"{num:,} x {name}" for name, num in Counter(stage["holders"]).items())
        offloading = ", offloading" if stage["offloaded"] else ""
        lines.append(f"  {part_in_words(first, end, index == 0)} on {holders}: {size(stage['bytes'])}{offloading}")
    if len(pool["stages"]) > _MAX_STAGES:
        lines.append(f"  and {len(pool['stages']) - _MAX_STAGES:,} more")
    if "parts" in pool:
        lines.append(f"Its step is {_spent_on(pool['parts'], pool['seconds'])}.")
    return "\n".join(lines)


def _spent_on(seconds_by_part: dict[str, float], step_s: float) -> str:
    parts = sorted(seconds_by_part.items(), key=lambda part: -part[1])
    return ", ".join(f"{seconds / step_s:.0%} {_PARTS[name]}" for name, seconds in parts if seconds >= 0.005 * step_s)


def _rate(tokens_per_s: float) -> str:
    return f"{tokens_per_s:,.0f}" if tokens_per_s >= 10 else f"{tokens_per_s:.2g}"


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _training_remarks(plan: Plan, num_steps: int) -> list[str]:
    remarks = []
    if plan["sync"]:
        remarks.append(f"Islands exchange {plan['sync']}.")
    every = plan["checkpoint_every"]
    if plan["faults_per_day"] >= 0.05 and every < num_steps:
        interval = f"{count(every, 'step')} ({duration(every * plan['step_seconds'])})"
        remarks.append(f"An island is lost every {duration(86400 / plan['faults_per_day'])}. Save every {interval}.")
    return remarks


def _name(plan: Plan) -> str:
    if not plan["sync"]:
        return str(plan["layout"])
    return " + ".join(f"{kind['count']} x ({kind['options'].get('layout', 'dp=1')})" for kind in plan["islands"])


def _training_row(plan: Plan) -> list[str]:
    flags = [
        f"{flag(name)} {value}"
        for name, value in plan["islands"][0]["options"].items()
        if name not in ("layout", "threads", "stages") and (name, value) != ("recompute", "none")
    ]
    return [
        _name(plan),
        f"{plan['devices']:,}",
        duration(plan["step_seconds"]),
        size(plan["memory_bytes"]),
        f"{plan['goodput']:.0%}",
        _days(plan["days"]),
        _money(plan["cost"]),
        " ".join(flags),
    ]


def _serving_row(plan: Plan) -> list[str]:
    return [
        plan["layout"],
        f"{plan['workers']:,}",
        f"{plan['devices']:,}",
        f"{plan['attainment']:.0%}",
        duration(plan["ttft_seconds"]),
        duration(plan["tpot_seconds"]),
        size(plan["memory_bytes"]),
        _money(plan["cost_per_hour"]),
    ]


def _days(days: float | None) -> str:
    if days is None:
        return "never"
    if days >= 100:
        return f"{days:,.0f}"
    return f"{days:.1f}" if days >= 1 else f"{days:.3f}"


def _money(amount: float | None) -> str:
    if amount is None:
        return ""
    return f"${amount:,.0f}" if amount >= 100 else f"${amount:.2f}"
