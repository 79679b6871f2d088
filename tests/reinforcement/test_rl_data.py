from processes import events
from rollouts import groups_of, write_rows


def test_held_out_prompts_and_a_test_file_are_not_trained_on(rl, tmp_path):
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/train.jsonl", [{"prompt": f"Say {n % 4}", "bonus": n} for n in range(8)])
    write_rows(tmp_path / "data/test.jsonl", [{"prompt": "Secret", "bonus": 0}])
    more = write_rows(tmp_path / "more.jsonl", [{"prompt": f"Say {n}", "bonus": n} for n in range(4)])
    run = rl(data=[tmp_path / "data", more], holdout=2, steps=None, group_size=2, max_tokens=2)
    assert events(run, "data")[0]["rows"] == 12
    trained = [group["row"] for group in groups_of(run)]
    assert len(set(trained)) == 9 and len({row % 4 for row in trained}) == 3


def test_a_split_column_keeps_test_prompts_out_unless_it_is_left_out(rl, tmp_path):
    rows = [{"prompt": f"Say {n}", "bonus": n, "split": "test" if n < 2 else "train"} for n in range(6)]
    options = {"data": write_rows(tmp_path / "all.jsonl", rows), "steps": 1, "group_size": 2, "max_tokens": 2}
    assert events(rl(**options), "data")[0]["rows"] == 4
    assert events(rl("all", columns="split=-", **options), "data")[0]["rows"] == 6
