"""DPO, ORPO, SimPO and KTO: the formulas' losses and gradients on every executor, and the reference model's cache."""

import copy
import json
import math
import signal
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from families import assert_same_weights, final_weights, save_model
from faults import hold_at, signal_at
from preferences import SETTINGS, kto_loss, pair_loss, small_chunks, write_preferences
from processes import column, events, lines, until
from results import assert_matches, wait
from tiers import force
from transformers import AutoModelForCausalLM, AutoTokenizer

import atoll
from atoll.data.prepare import ReadOptions, prepare
from atoll.models.loss_model import LossModel
from atoll.training.batch import Batch
from atoll.training.objectives.kto import mismatched
from atoll.training.reference import ReferenceCache
from atoll.training.source import corpus_batch

pytestmark = pytest.mark.slow

# A step takes all seven rows. Plain SGD without clipping turns the weights' change into the sum of the gradients.
PLAIN = {"steps": 3, "batch": 7, "optimizer": "sgd", "lr": 0.02, "clip": 0, "warmup": 0, "schedule": "constant"}
EPOCHS = {"steps": 6, "batch": 3, "optimizer": "sgd", "lr": 0.02}
METRICS = ("reward_margin", "reward_accuracy", "chosen_reward", "rejected_reward", "kl")


def kind_of(objective):
    return "labeled" if objective == "kto" else "pairs"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    return {kind: write_preferences(folder / f"{kind}.jsonl", kind) for kind in ("pairs", "labeled")}


@pytest.fixture(scope="module")
def options_of(files):
    def options_of(objective):
        path = files[kind_of(objective)]
        return {"objective": objective, "data": path, "eval_data": path, **SETTINGS[objective]}

    return options_of


def read_corpus(path, model, kind):
    return prepare(str(path), AutoTokenizer.from_pretrained(model), ReadOptions(seq_len=256, kind=kind))


@pytest.fixture(scope="module")
def formula(files):
    """Each step's log line and the next one's, the starting weights, and the trained ones."""

    @cache
    def formula(objective, model):
        corpus = read_corpus(files[kind_of(objective)], model, kind_of(objective))
        rows = range(len(corpus))
        stock = AutoModelForCausalLM.from_pretrained(model)
        start = copy.deepcopy(stock)
        log = []
        for step in range(PLAIN["steps"] + 1):
            if objective == "kto":
                others = mismatched(corpus_batch(corpus, rows)).samples(rows)
                samples = [corpus[row] for row in rows]
                loss, metrics = kto_loss(stock, start, samples, corpus.labels.tolist(), others, **SETTINGS["kto"])
            else:
                loss, metrics = pair_loss(
                    objective, stock, start, list(map(corpus.samples, rows)), **SETTINGS[objective]
                )
            stock.zero_grad()
            loss.backward()
            grad_norm = torch.nn.utils.get_total_norm([each.grad for each in stock.parameters()])
            log.append({"loss": loss.item(), "grad_norm": grad_norm.item(), **metrics})
            if step < PLAIN["steps"]:
                torch.optim.SGD(stock.parameters(), PLAIN["lr"]).step()
        return log, start.state_dict(), stock.state_dict()

    return formula


def assert_follows_formula(run, expected):
    log, start, trained = expected
    evaluations = lines(run, "eval_loss")
    for key in log[0]:
        assert column(run, key) == pytest.approx([line[key] for line in log[:-1]], rel=1e-4, abs=2e-5), key
        if key != "grad_norm":
            found = [line[f"eval_{key}"] for line in evaluations]
            assert found == pytest.approx([log[0][key], log[-1][key]], rel=1e-4, abs=2e-5), key
    weights = final_weights(run)
    error = torch.cat([(tensor - trained[name]).flatten() for name, tensor in weights.items()])
    change = torch.cat([(start[name] - trained[name]).flatten() for name in weights])
    assert error.norm() < 1e-4 * change.norm()


def assert_same_log(run, other):
    assert_matches(run, other)
    for key in METRICS:
        for name in (key, f"eval_{key}"):
            assert column(run, name) == pytest.approx(column(other, name), rel=1e-3, abs=2e-5), name


@pytest.mark.parametrize("objective", SETTINGS)
@pytest.mark.parametrize("executor", ["local", "offloaded"])
def test_one_process_follows_the_formula(objective, executor, options_of, formula, model, train, monkeypatch):
    small_chunks(monkeypatch.setattr)
    force(monkeypatch.setattr, round_tokens=500)
    sizes = {"memory": "100GB"} if executor == "offloaded" else {"micro_tokens": 400}
    run = train(**PLAIN, **options_of(objective), **sizes)
    assert ("layer-wise offloading" in events(run, "loaded")[0]["message"]) == (executor == "offloaded")
    assert_follows_formula(run, formula(objective, model))
    assert objective != "kto" or max(column(run, "kl")) > 0.1


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        *((objective, {"layout": layout}) for objective in SETTINGS for layout in ("tp=2", "pp=2")),
        *((objective, {"islands": 2, "sync": "exact"}) for objective in SETTINGS),
        ("dpo", {"layout": "cp=2", "split_rows": "all"}),
        ("dpo", {"layout": "fsdp=2", "micro_tokens": 200}),
        ("simpo", {"layout": "tp=2", "overlap": "halves"}),
        ("orpo", {"layout": "pp=2", "spread_vocabulary": True}),
    ],
    ids=str,
)
def test_several_processes_follow_the_formula(objective, options, options_of, formula, model, start, tmp_path):
    start(prepare=[small_chunks], **PLAIN, **options_of(objective), **options).wait()
    assert_follows_formula(tmp_path / "run", formula(objective, model))


def test_a_model_that_cannot_be_packed_follows_the_formula(options_of, formula, train, tmp_path):
    model = save_model(tmp_path / "bloom", "bloom", hidden_dropout=0.5)
    run = train(**PLAIN, **options_of("dpo"), model=model)
    assert "cannot be packed" in events(run, "loaded")[0]["message"]
    assert_follows_formula(run, formula("dpo", model))


def test_lora_with_a_chunked_head_equals_lora_with_a_whole_one(options_of, train, monkeypatch):
    options = PLAIN | options_of("dpo") | {"lora": 4, "lora_dropout": 0.2}
    whole = train("whole", **options)
    small_chunks(monkeypatch.setattr)
    chunked = train("chunked", **options)
    assert column(whole)[0] == pytest.approx(math.log(2))
    assert column(whole)[-1] < 0.68
    assert_same_log(chunked, whole)


def test_qlora_has_the_quantized_model_as_its_reference(options_of, train, command):
    options = options_of("dpo")
    run = train(**PLAIN, **options, lora=4, quantize="int8", kernels="torch")
    first, last = column(run, "eval_loss")
    assert first == pytest.approx(math.log(2))
    assert last < 0.68
    del options["eval_data"]
    result = json.loads(command("eval", model=run, **options, dtype="float32", kernels="torch", json=True))
    assert result["loss"] == pytest.approx(last, rel=1e-4)


@pytest.fixture
def passes(monkeypatch):
    """For each forward pass of the local executor: whether backward followed, and how many tokens it computed."""
    found = []
    loss = LossModel.loss

    def counted(self, samples, factor=None, *arguments, **options):
        total = loss(self, samples, factor, *arguments, **options)
        found.append((factor is not None, self.num_tokens))
        return total

    monkeypatch.setattr(LossModel, "loss", counted)
    return found


def test_a_prompt_is_computed_once_and_a_reference_once(files, model, train, passes):
    train(**PLAIN, data=files["pairs"], micro_tokens=1)
    corpus = read_corpus(files["pairs"], model, "pairs")
    prompt_lengths = [corpus[row].loss_mask.argmax() for row in range(len(corpus))]
    trained = sum(num_tokens for has_backward, num_tokens in passes if has_backward)
    assert trained <= PLAIN["steps"] * (corpus.stats.tokens - sum(prompt_lengths))
    assert sum(num_tokens for has_backward, num_tokens in passes if not has_backward) == trained / PLAIN["steps"]


def test_a_short_run_pays_only_for_its_own_rows(train, passes, tmp_path):
    train(data=write_preferences(tmp_path / "many.jsonl", num_rows=200), steps=1, batch=2, micro_tokens=1)
    assert [has_backward for has_backward, _ in passes] == [False, False, True, True]


def test_a_sweep_shares_the_reference(options_of, train, passes):
    options = EPOCHS | options_of("dpo") | {"eval_data": None, "micro_tokens": 1}
    sweep = train("sweep", **options | {"lr": None, "sweep": "lr=0.05,0.02"})
    assert 7 <= sum(not has_backward for has_backward, _ in passes) <= 8  # A step across two epochs may repeat a row.
    assert column(sweep / "sweep/lr=0.02") == pytest.approx(column(train(**options)), rel=1e-5)


@pytest.fixture(scope="module")
def undisturbed(recipe, options_of, tmp_path_factory):
    @cache
    def undisturbed(objective):
        out = tmp_path_factory.mktemp(objective) / "run"
        atoll.train(**recipe | EPOCHS | options_of(objective), out=out)
        return out

    return undisturbed


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_a_killed_run_resumes_with_the_same_reference(keeps_cache, options_of, undisturbed, start, tmp_path):
    run = tmp_path / "run"
    killed = start(prepare=[signal_at(3, signal.SIGKILL)], **EPOCHS, **options_of("dpo"), checkpoint_every=1)
    killed.wait(-signal.SIGKILL)
    if not keeps_cache:
        (run / "reference_logprobs.jsonl").unlink()
    killed.again().wait()
    assert events(run, "resumed")
    assert_same_log(run, undisturbed("dpo"))
    assert_same_weights(run, undisturbed("dpo"), 0 if keeps_cache else 1e-6)


def test_kto_does_not_notice_a_lost_island_or_a_joiner(options_of, undisturbed, fleet, start, tmp_path):
    cues = {0: [hold_at(4, tmp_path / "go")], 1: [signal_at(2, signal.SIGKILL)]}
    first, lost = fleet(2, cues=cues, **EPOCHS, **options_of("kto"), sync="exact")
    lost.wait(-signal.SIGKILL)
    until(lambda: len(lines(tmp_path / "island0")) >= 3)
    joiner = start("joiner", join=first.address)
    until(lambda: events(tmp_path / "joiner", "loaded"))
    (tmp_path / "go").touch()
    wait([first, joiner])
    assert_same_log(tmp_path / "island0", undisturbed("kto"))
    assert_same_log(tmp_path / "joiner", undisturbed("kto"))


def test_gradient_coding_reports_the_whole_step(options_of, undisturbed, start, tmp_path):
    start(**EPOCHS, **options_of("kto"), islands=2, sync="coded").wait()
    assert_same_log(tmp_path / "run", undisturbed("kto"))


def test_zeroth_order_training_has_the_same_reference(options_of, train):
    run = train(**options_of("dpo"), optimizer="zo", lr=1e-4, steps=2)
    first, last = column(run, "eval_loss")
    assert first == pytest.approx(math.log(2))
    assert last != pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize(("kind", "objective", "first_loss"), [("pairs", "dpo", math.log(2)), ("labeled", "kto", 0.5)])
def test_the_columns_choose_the_objective_and_its_defaults(kind, objective, first_loss, files, train):
    run = train(data=files[kind], lr=None, steps=1, dtype="bfloat16")
    identity = json.loads((run / "run.json").read_text())["identity"]
    assert (identity["objective"], identity["beta"], identity["lr"]) == (objective, 0.1, 1e-6)
    assert column(run) == pytest.approx([first_loss])
    assert column(run, "reward_accuracy") == [0]


@pytest.mark.parametrize("objective", SETTINGS)
def test_eval_compares_a_run_with_its_starting_model(objective, options_of, formula, model, train, command):
    options = options_of(objective)
    run = train(**PLAIN, **options | {"eval_data": None})
    del options["eval_data"]
    log, _, _ = formula(objective, model)

    def assert_gives(expected, **more):
        result = json.loads(command("eval", **options, dtype="float32", json=True, **more))
        for key in expected.keys() - {"grad_norm"}:
            assert result[key] == pytest.approx(expected[key], rel=1e-4, abs=2e-5), key

    assert_gives(log[-1], model=run)
    assert_gives(log[0], model=model)
    if objective == "dpo":
        assert_gives(log[-1], model=run / "model", memory="100GB")
        assert_gives(log[0], model=run, reference=run)


def test_a_continued_adapter_is_part_of_the_starting_model(files, recipe, command, tmp_path):
    options = recipe | {"data": files["pairs"], "steps": 2, "lr": 0.02, "sample": "Hello"}
    tuned = atoll.train(**options, objective="sft", lora=4, out=tmp_path / "sft")
    run = tmp_path / "dpo"
    result = atoll.train(**options | {"model": tmp_path / "sft/adapter"}, eval_data=files["pairs"], out=run)
    assert result.first_eval_loss == pytest.approx(math.log(2))
    assert result.first_sample == tuned.sample != tuned.first_sample
    for more, tolerance in (({}, 1e-4), ({"memory": "100GB"}, 1e-4), ({"quantize": "int8"}, 0.1)):
        found = json.loads(command("eval", model=run, data=files["pairs"], dtype="float32", json=True, **more))
        assert found["chosen_reward"] == pytest.approx(column(run, "eval_chosen_reward")[-1], abs=tolerance), more


def test_settings_that_would_be_ignored_are_refused(files, recipe, command, tmp_path):
    def refusal(verb="train", **options):
        return command(verb, code=2, model=recipe["model"], **{"data": files["pairs"]} | options)

    assert "--beta does not work with" in refusal(data=recipe["data"], beta=0.1, out=tmp_path / "run")
    assert "without --objective simpo" in refusal("eval", simpo_gamma=1)
    assert "without --objective kto" in refusal(desirable_weight=2, out=tmp_path / "run")
    assert "--reference" in refusal(reference=recipe["model"], out=tmp_path / "run")
    assert "--reference" in refusal("eval", objective="simpo", reference=recipe["model"])


def test_a_mismatched_sample_has_its_own_prompt_and_another_response(files, model):
    corpus = read_corpus(files["labeled"], model, "labeled")
    rows = range(len(corpus))
    responses = [ids[loss_mask].tolist() for ids, loss_mask in map(corpus.__getitem__, rows)]
    for row, (ids, loss_mask) in enumerate(mismatched(corpus_batch(corpus, rows)).samples(rows)):
        assert ids[~loss_mask].tolist() == corpus[row].ids[~corpus[row].loss_mask].tolist()
        assert len(ids) <= corpus.lengths.max()
        others = responses[:row] + responses[row + 1 :]
        assert ids[loss_mask].tolist() in [response[: loss_mask.sum()] for response in others]


def test_the_cache_skips_a_torn_line_and_another_models(tmp_path):
    path = tmp_path / "cache.jsonl"
    first, second = (Batch.of([(np.array([1, token]), np.array([False, True]))]) for token in (2, 3))
    ReferenceCache(path, "one").add(first, lambda _: [np.float32([-1.5])])
    with path.open("ab") as file:
        file.write(b'\n{"format":1,"mo\xff')
    ReferenceCache(path, "one").add(second, lambda _: [np.float32([-2.5])])
    reopened = ReferenceCache(path, "one")
    assert reopened.sums(first) + reopened.sums(second) == [-1.5, -2.5]
    assert len(ReferenceCache(path, "two").missing([first, second])) == 2


def test_a_users_own_loss_on_pairs(files, train):
    @dataclass(frozen=True)
    class Hinge(atoll.Objective):
        corpus_kind = "pairs"
        needs_reference_sums = True

        def prepare(self, batch, model):
            return batch.with_sample_extras(reference=model.reference_sums(batch))

        def row_losses(self, logprobs, extras, rows):
            chosen, rejected = (rows.sum(logprobs) - rows.first(extras["reference"])).unbind(1)
            return (1 - 0.1 * (chosen - rejected)).relu()

    first, *_, last = column(train(**PLAIN, data=files["pairs"], objective=Hinge))
    assert first == pytest.approx(1)
    assert last < 0.9


def test_islands_that_take_local_steps_log_the_same_rewards(options_of, fleet, tmp_path):
    wait(fleet(2, **EPOCHS, **options_of("dpo"), sync="diloco", sync_every=2))
    margins = column(tmp_path / "island0", "reward_margin")
    assert len(margins) == EPOCHS["steps"]
    assert margins == column(tmp_path / "island1", "reward_margin")
    assert margins[-1] > 0
