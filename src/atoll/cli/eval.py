"""`atoll eval`."""

from typing import Any

from atoll.cli.config import parse
from atoll.cli.results import interval_in_words, print_result
from atoll.config.train import EvalConfig
from atoll.preflight import check_evaluation
from atoll.scoring.stored import format_metric


def main(arguments: list[str]) -> None:
    config = parse(EvalConfig, "eval", arguments)
    check_evaluation(config)

    from atoll.evaluation.run import evaluate

    print_result(config.json, lambda: evaluate(config), _in_words)


def _in_words(result: dict[str, Any]) -> str:
    summary = "Loss {loss:.4f}, over {tokens:,} loss tokens in {rows:,} samples.".format(**result)
    if "reward_accuracy" in result:
        margin = f", reward margin {result['reward_margin']:.4f}" if "reward_margin" in result else ""
        summary = (
            "{objective} loss {loss:.4f}{margin}, reward accuracy {reward_accuracy:.1%}, over {rows:,} rows.".format(
                **result, margin=margin
            )
        )
    if result.get("objective") == "distill":
        summary += " KL divergence from the teacher {kl:.4f}, cross-entropy {cross_entropy:.4f}.".format(**result)
    lines = [*result["notes"], summary]
    for name, value in result["metrics"].items():
        interval = interval_in_words(result["metric_intervals"].get(name))
        lines.append(f"{name} {format_metric(value)}{interval}, over {len(result['completions']):,} prompts.")
    return "\n".join(lines)
