"""Weighted mixes, and columns that choose the objective, through the commands."""

import json

import pytest
from processes import column, events
from results import assert_matches, wait

import atoll
from atoll.config.options import read_toml
from atoll.config.train import TrainConfig
from atoll.training.job import prepare_job

LABELED = [{"prompt": f"Q{n}", "completion": "a" * (n + 1), "label": n > 0} for n in range(5)]
SHAREGPT_PAIRS = [
    {"conversations": [{"from": "human", "value": f"Q{n}"}], "chosen": "a" * (n + 1), "rejected": "b"} for n in range(4)
]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.fixture
def sources(tmp_path):
    """Twelve samples with 2 loss tokens, and four with 10 under other column names."""
    short = write(tmp_path / "short.jsonl", [{"prompt": f"Q{n:x}", "completion": "a"} for n in range(12)])
    (tmp_path / "long.csv").write_text("mr,ref\n" + "".join(f"R{n},bbbbbbbbb\n" for n in range(4)))
    return [short, f"{tmp_path / 'long.csv'}::prompt=mr,completion=ref"]


def test_data_shows_the_share_of_each_source(model, sources, command):
    def figures(*flags):
        result = json.loads(command("data", "--json", *flags, model=model, data=sources))
        return [[row[key] for key in ("rows", "share", "loss_token_share", "epochs")] for row in result["sources"]]

    assert figures() == [[12, 0.75, 24 / 64, 1.0], [4, 0.25, 40 / 64, 1.0]]
    assert figures("--data-weights", "1,3") == [
        pytest.approx([12, 0.25, 8 / 128, 1 / 3]),
        pytest.approx([4, 0.75, 120 / 128, 3.0]),
    ]
    printed = command("data", model=model, data=sources, data_weights="1,3")
    assert printed.count("gives 75.0% of the samples and 93.8% of the loss tokens: 3.00 epochs of its 4 rows") == 1


def test_a_mix_trains_on_its_shares_and_resumes_only_with_them(sources, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"data": ["short.jsonl", "long.csv::prompt=mr,completion=ref"], "holdout": 3}
    run = train(**options, data_weights=[1, 3], steps=2)
    assert read_toml(run / "config.toml")["data"] == sources
    train(**options, data_weights=[0.25, 0.75], steps=3)
    assert events(run, "resumed")[0]["step"] == 2
    # One short sample of 22 tokens, and three long ones of 30.
    assert column(run, "tokens") == [step * (22 + 3 * 30) for step in (1, 2, 3)]
    for weights in ([1, 1], None):
        with pytest.raises(atoll.UserError, match="different run: now --data-weights is"):
            train(**options, data_weights=weights, steps=3)


def test_without_weights_the_sources_are_one_data_set(model, sources, tmp_path):
    records = [{"prompt": f"Q{n:x}", "completion": "a"} for n in range(12)]
    records += [{"prompt": f"R{n}", "completion": "b" * 9} for n in range(4)]
    several, one = (
        prepare_job(TrainConfig(model=model, data=data, holdout=3), weights=False)
        for data in (sources, write(tmp_path / "all.jsonl", records))
    )
    assert (several.identity, several.rows(1)) == (one.identity, one.rows(1))


def test_a_plan_reads_a_mix_for_distillation(model, sources, command):
    printed = command("plan", model=model, teacher=model, data=sources, data_weights="1,3", hardware="h100", batch=8)
    assert "2 steps of 8 samples" in printed


def test_a_source_with_no_sample_can_have_no_share(model, sources, command, tmp_path):
    empty = write(tmp_path / "empty.jsonl", [{"prompt": "q", "completion": "a", "weight": 0}])
    refusal = command("data", model=model, data=[*sources, empty], data_weights="1,1,1", code=2)
    assert "empty.jsonl gives no sample" in refusal


@pytest.mark.slow
def test_a_joiner_gets_a_mix_of_pairs_from_the_run(train, fleet, tmp_path):
    pairs = [{"prompt": f"Q{n}", "chosen": "a" * (n + 1), "rejected": "b"} for n in range(9)]
    data = [write(tmp_path / "a.jsonl", pairs[:6]), write(tmp_path / "b.jsonl", pairs[6:])]
    options = {"data": data, "data_weights": "1,2", "steps": 3, "holdout": 2}
    wait(fleet(2, sync="exact", **options))
    assert read_toml(tmp_path / "island1/config.toml")["objective"] == "dpo"
    assert_matches(tmp_path / "island1", train("alone", **options))


def test_data_says_which_objective_the_columns_chose(model, command, tmp_path):
    printed = command("data", model=model, data=write(tmp_path / "a.jsonl", LABELED))
    assert "The objective is kto, with 4 desirable and 1 undesirable samples" in printed
    assert "The first sample, which is undesirable" in printed
    printed = command("data", model=model, data=write(tmp_path / "b.jsonl", SHAREGPT_PAIRS))
    assert "Read 4 preference pairs" in printed and "The objective is dpo" in printed
    assert printed.index("[[a") < printed.index("Its rejected sample") < printed.index("[[b")


def as_if_auto_had_meant_sft(run):
    record = json.loads((run / "run.json").read_text())
    del record["start"]["defaults"]["objective"]
    (run / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize(("records", "objective"), [(LABELED, "kto"), (SHAREGPT_PAIRS, "dpo")])
def test_only_a_run_of_an_earlier_release_stays_supervised(records, objective, train, tmp_path):
    data = write(tmp_path / "a.jsonl", records)
    run = train(data=data, steps=1, objective="sft")
    with pytest.raises(atoll.UserError, match=f"different run: .*--objective is {objective}"):
        train(data=data, steps=2)
    as_if_auto_had_meant_sft(run)
    for steps in (2, 3):
        train(data=data, steps=steps)
    assert [event["step"] for event in events(run, "resumed")] == [1, 2]
    assert read_toml(run / "config.toml")["objective"] == "sft"


def test_an_earlier_run_on_the_chosen_column_does_not_pass_for_dpo(train, tmp_path):
    data = write(tmp_path / "a.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    as_if_auto_had_meant_sft(train(data=data, steps=1, columns="prompt=prompt,completion=chosen"))
    with pytest.raises(atoll.UserError, match=r"different run: .*--objective is dpo"):
        train(data=data, steps=2)
    train(data=data, steps=2, columns="prompt=prompt,completion=chosen")
