"""The table of what combines agrees with what the verbs accept, and the options' scopes with what runs store."""

from itertools import combinations as pairs_of

import pytest

import atoll
from atoll.config import combinations
from atoll.config.layout import Degrees
from atoll.config.options import make
from atoll.config.train import RECIPE_OPTIONS
from atoll.preflight import check_training

EXAMPLES = {
    combinations.LAYOUT: [{"layout": "fsdp=2"}],
    combinations.MEMORY: [{"memory": "4GB"}],
    combinations.POOL: [{"pool": True}],
    combinations.LORA: [{"lora": 4}],
    combinations.ZEROTH_ORDER: [{"optimizer": "zo"}],
    combinations.SWEEP: [{"sweep": "lr=1,2"}],
    combinations.FEDERATED: [{"sync": "fedavg"}, {"sync": "fedcompass"}],
    combinations.LOSSY_SYNC: [{"sync": "diloco"}, {"sync": "powersgd"}],
}


def start_training(**options):
    check_training(make(atoll.TrainConfig, options))


def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except atoll.UserError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    "pair", list(pairs_of(combinations.MAIN_FEATURES, 2)), ids=lambda pair: pair[0].label + pair[1].label
)
def test_train_refuses_the_pairs_that_the_matrix_does(pair):
    refusal = combinations.refusal_of_pair(*pair)
    for first in EXAMPLES[pair[0]]:
        for second in EXAMPLES[pair[1]]:
            assert error_of(start_training, **first | second) == (refusal and refusal.message)


def test_only_these_pairs_are_refused():
    pairs = pairs_of(combinations.MAIN_FEATURES, 2)
    assert {(a.label, b.label) for a, b in pairs if combinations.refusal_of_pair(a, b)} == {
        (method, sync) for method in ("--optimizer zo", "--sweep") for sync in ("a federated --sync", "a lossy --sync")
    } | {("--pool", other) for other in ("--optimizer zo", "--sweep", "a federated --sync")}


@pytest.mark.parametrize("feature", combinations.MAIN_FEATURES, ids=lambda feature: feature.label)
def test_rl_refuses_the_features_that_the_matrix_does(feature):
    refusal = combinations.refusal_in_rl(feature)
    for options in EXAMPLES[feature]:
        error = error_of(make, atoll.RlConfig, options)
        assert error.endswith(f"{refusal.reason} {refusal.fix}") if refusal else error is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_alpha": 2}, "--lora-alpha has no meaning without --lora"),
        ({"memory": "1GB", "compile": "always"}, "--compile always does not work with --memory"),
        ({"zo_directions": 2}, "--zo-directions has no meaning without --optimizer zo"),
        ({"sync": "byte"}, "--sync byte has no meaning without --optimizer zo"),
        ({"optimizer": "zo", "sync": "coded"}, "Use --sync exact or byte"),
        ({"optimizer": "zo", "sync": "byte", "sync_codec": "int8"}, "options that change a --sync preset"),
        ({"optimizer": "zo", "sync": "byte", "zo_parallel": "data"}, "Leave out --zo-parallel"),
        ({"optimizer": "zo", "sync": "byte", "islands": 2}, "at least --zo-directions 2"),
        ({"optimizer": "zo", "sync": "byte", "sweep": "lr=1,2"}, "--sweep needs exact gradients"),
        ({"optimizer": "zo", "sweep": "clip=1,2"}, "no gradient to --clip"),
        ({"optimizer": "zo", "layout": "fsdp=2", "zeropp": "all"}, "does not work with --zeropp"),
        ({"optimizer": "zo", "zo_directions": 9}, "Raise --batch"),
        ({"optimizer": "zo", "clip": 0}, None),
        ({"optimizer": "sgd", "adam_beta2": 0.99}, "--adam-beta2 does not work with --optimizer sgd or zo"),
        ({"muon_momentum": 0.9}, "--muon-momentum has no meaning without --optimizer muon"),
        ({"optimizer": "muon", "adam_beta2": 0.99, "muon_momentum": 0.9}, None),
        ({"min_lr": 0, "schedule": "constant"}, "A constant learning rate does not decay"),
        ({"min_lr": 0.2, "lr": 0.1}, "--min-lr 0.2 is above the peak"),
        ({"min_lr": 0.2, "sweep": "lr=0.1,0.3"}, "--min-lr 0.2 is above the peak"),
        ({"min_lr": 0.2, "lr": 0.1, "sweep": "lr=0.2,0.3"}, None),
        ({"adam_beta1": 1}, "--adam-beta1"),
        ({"sweep": "lr=1,2", "sync": "m-sgc"}, None),
        ({"layout": "ep=2", "zero": 2}, None),
        ({"layout": "auto", "zero": 2}, None),
        # A joiner may repeat any of the run's options.
        ({"join": "127.0.0.1:1", "zo_directions": 2}, None),
        ({"join": "127.0.0.1:1", "sync": "cellm"}, None),
    ],
    ids=str,
)
def test_other_combinations_in_train(options, words):
    error = error_of(start_training, **options)
    assert words in error if words else error is None


@pytest.mark.parametrize(
    ("config_class", "options", "words"),
    [
        (atoll.ServeConfig, {"top_pages": 2, "speculate": 2}, "--top-pages does not work with --speculate"),
        (atoll.GenerateConfig, {"draft_model": "m", "prefill_workers": 1}, "does not work with --prefill-workers"),
        (atoll.PlanConfig, {"requests": "trace.csv", "batch": 8}, "--batch does not work with --requests"),
        (atoll.PlanConfig, {"tokens": 9, "steps": 1}, "Give one of --tokens, --steps and --epochs"),
        (atoll.PlanConfig, {"lora_alpha": 2}, "without --lora"),
        (atoll.RlConfig, {"join": "127.0.0.1:1", "islands": 2}, "A joiner is one worker"),
        (atoll.RlConfig, {"staleness": 0, "stream": False}, None),
    ],
    ids=str,
)
def test_combinations_in_other_verbs(config_class, options, words):
    error = error_of(make, config_class, options)
    assert words in error if words else error is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layout": "fsdp=2"}, "Serving has no fsdp"),
        ({"layout": "cp=2,tp=2"}, "each go with dp alone"),
        ({"layout": "cp=2,ep=2"}, "each go with dp alone"),
        ({"layout": "tp=2", "stages": "1,1"}, "--stages has no meaning without pp in --layout"),
        ({"layout": "dp=2,tp=2", "prefill_workers": 1}, "replicas of one process"),
        ({"layout": "dp=2", "prefill_workers": 1}, None),
        ({"layout": "dp=2,ep=2", "affinity": "prompts.txt"}, None),
        ({"layout": "tp=2,pp=2", "overlap": "halves", "stages": "1,1"}, None),
    ],
    ids=str,
)
def test_layouts_in_serving(options, words):
    config = atoll.ServeConfig(**options)
    error = error_of(combinations.check, combinations.SERVING_LAYOUT, config, Degrees.parse(config.layout))
    assert words in error if words else error is None


def test_the_recipe_is_the_one_that_stored_runs_have():
    """Another option or order would give them another identity and another default folder."""
    assert " ".join(RECIPE_OPTIONS) == (
        "seq_len seed batch lr warmup schedule optimizer weight_decay clip dropout lora lora_alpha train_embeddings"
    )
