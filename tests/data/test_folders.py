"""A folder gives the rows of one split, and several sources are read in the order given."""

import json

import datasets
import pytest

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.data import loading
from opd_jax.evaluation import suite

CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: b.jsonl}, {split: test, path: a.jsonl}]
---
"""
PAPERS = [
    "README.txt",
    "dataset_info.json",
    ".a.jsonl",
    ".git/a.json",
    "__MACOSX/a.csv",
    "~$a.xlsx",
]
WRITTEN = ["responses_dropped.jsonl", "write/record.json", "write/0.jsonl", "eval/a.jsonl"]


def make(folder, names):
    """Each file holds one prompt, which is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(CARD if name == "README.md" else json.dumps({"prompt": name}))
    return folder


def texts(source, **options):
    return [problem.text for problem in loading.load(schema.Data(str(source)), **options)]


@pytest.mark.parametrize(
    ("train", "test", "unread"),
    [
        (["a.jsonl", "contest/latest.json", "z.jsonl"], None, [*PAPERS, "a.py", "_SUCCESS"]),
        (["train/0.jsonl", "train/1.jsonl"], ["test/0.jsonl"], ["dev/0.jsonl"]),
        (["gsm8k_train.jsonl"], ["gsm8kTest.jsonl"], []),
        (["Trainset.jsonl"], ["held-out.jsonl"], []),
        (["b.jsonl"], ["a.jsonl"], ["README.md"]),
        (["responses.jsonl"], None, WRITTEN),
        (["a/responses.jsonl", "b.jsonl"], None, [f"a/{name}" for name in WRITTEN]),
    ],
)
def test_a_folder_gives_one_split(tmp_path, train, test, unread):
    folder = make(tmp_path / "my [test] data", [*train, *(test or []), *unread])
    assert texts(folder) == train
    assert texts(f"{folder}/", default_split="test") == (test or train)


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["problems.jsonl", "test.jsonl"], "not clear which one problems.jsonl"),
        (["training/a.jsonl", "training/test.jsonl"], "not clear which one training/test.jsonl"),
        (["dev.jsonl", "test.jsonl"], "none is train"),
        (["a.jsonl", "a.parquet"], "may be the same rows"),
        (["a.jsonl", "notes.txt"], "notes.txt, which may be notes"),
        (["write/record.json", "write/0.jsonl"], "responses.jsonl, which is missing"),
        (["a.py"], "has no JSONL"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, complaint):
    with pytest.raises(UserError, match=complaint):
        texts(make(tmp_path, names))


def test_save_to_disk_keeps_order_splits_and_the_names_of_labels(tmp_path):
    questions = [f"q{number}" for number in range(12)]
    train = datasets.Dataset.from_dict({"question": questions, "answer": [1, 0, -1] * 4})
    train = train.cast_column("answer", datasets.ClassLabel(names=["no", "yes"]))
    parts = datasets.DatasetDict({"train": train, "extra": train.select([3, 1])})
    parts.save_to_disk(tmp_path, num_shards={"train": 3, "extra": 1})
    # This leaves a cache file beside the shards.
    datasets.load_from_disk(tmp_path / "train").map(lambda _: {"question": "changed"})
    train.to_parquet(tmp_path / "a.parquet")
    for source in (tmp_path, tmp_path / "train", tmp_path / "a.parquet"):
        found = [(p.text, p.answer) for p in loading.load(schema.Data(str(source)))]
        assert found == list(zip(questions, ["yes", "no", None] * 4, strict=True))
    assert texts(tmp_path / "extra") == ["q3", "q1"]
    with pytest.raises(UserError, match=r"no split test.*Name the folder of one"):
        texts(tmp_path, default_split="test")
    next(tmp_path.glob("train/data-00001*")).unlink()
    with pytest.raises(UserError, match=r"data-00001-of-00003\.arrow, which is missing"):
        texts(tmp_path)


def test_several_sources_and_paths_with_commas(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, ["a.jsonl", "b, c.jsonl", "d,e/f.jsonl"]))
    assert texts("b, c.jsonl") == ["b, c.jsonl"]
    assert texts("d,e, b, c.jsonl,a.jsonl,") == ["d,e/f.jsonl", "b, c.jsonl", "a.jsonl"]
    assert texts("d,e/*.jsonl,builtin:sums") == ["d,e/f.jsonl", *texts("builtin:sums")]
    with pytest.raises(UserError, match=r"data file z\.jsonl: No such file"):
        texts("a.jsonl,z.jsonl")
    (tmp_path / "z.jsonl").touch()
    with pytest.raises(UserError, match=r"z\.jsonl is empty"):
        texts("a.jsonl,z.jsonl")


def test_each_evaluation_source_is_a_benchmark_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, ["a,b.jsonl", "sums/train.jsonl", "sums/test.jsonl"]))
    benchmarks = suite.load(schema.Settings(eval=schema.Eval(sources="a,b.jsonl, sums/")))
    found = {each.name: [problem.text for problem in each.problems] for each in benchmarks}
    assert found == {"a_b": ["a,b.jsonl"], "sums": ["sums/test.jsonl"]}
