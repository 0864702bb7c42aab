"""Every format gives the same problems, however it was saved, and names a broken row's line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.data import loading
from opd_jax.data.problem import Problem
from opd_jax.data.reading import files, json_rows, rows
from opd_jax.data.reading.row_parser import RowParser
from tests import tiny

PAIRS = [
    ('Größe, of "it";\nin m²?', "070"),
    ("Half\tof one? ", "1/2"),
    ("1 - 1?", "0"),
    ("?", None),
]
ROWS = [{"question": text, "answer": answer} for text, answer in PAIRS]
EXPECTED = [Problem.from_text(*pair) for pair in PAIRS]


def table(delimiter=",", header=("question", "answer"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [header, *PAIRS]
    )
    return text.getvalue()


def parquet(content):
    file = io.BytesIO()
    pq.write_table(content, file)
    return file.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PARQUET = parquet(pa.Table.from_pylist(ROWS))
TEXTS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "minified.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "wrapped-minified.json": json.dumps({"data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    **{
        f"pandas-{orient}.json": pd.DataFrame(ROWS).to_json(orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
    "pandas-indented.json": pd.DataFrame(ROWS, index=[9, 10, "b", "a"]).to_json(indent=2),
    "columns.json": json.dumps(pa.Table.from_pylist(ROWS).to_pydict()),
    "lines.txt": JSONL,
    "commas.txt": "Week 3\n" + table(),
    "commas.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(";"),
    "titled.csv": "[Draft] Week 3\nQuestion,set B\n,\n" + table(header=("Question", "ANSWER")),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
}


@pytest.fixture
def load(tmp_path):
    def save_and_load(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return loading.load(schema.Data(str(tmp_path / name), **settings))

    return save_and_load


@pytest.mark.parametrize("name", TEXTS)
def test_text_formats_as_people_save_them(load, name):
    text = TEXTS[name]
    assert load(name, text) == EXPECTED
    assert load(name, f"\n\n{text}\n \n".replace("\n", "\r\n")) == EXPECTED
    assert load(name, text.encode("utf-8-sig")) == EXPECTED
    assert load(name, text.encode("utf-16")) == EXPECTED
    assert load(f"{name}.gz", gzip.compress(text.encode("utf-16"))) == EXPECTED


def test_parquet_plain_gzipped_or_misnamed(load):
    assert load("a.parquet", PARQUET) == load("a.jsonl", PARQUET) == EXPECTED
    assert load("a.parquet.gz", gzip.compress(PARQUET)) == EXPECTED


@pytest.mark.parametrize(
    ("column", "answers"),
    [
        (pa.array([0, 70]), ["0", "70"]),
        (pa.array([5.0, float("nan")]), ["5", None]),
        (pa.array([0.1, None], pa.float32()), ["0.1", None]),
    ],
)
def test_numeric_parquet_answers(load, column, answers):
    problems = load("a.parquet", parquet(pa.table({"Prompt": ["a", "b"], "answer": column})))
    assert [problem.answer for problem in problems] == answers


def whole_rows(path):
    layout = RowParser(schema.Data(), "data.source")
    return [row for _, (_, row) in files.read(str(path), layout, "train")]


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("write", [pq.write_table, pa.feather.write_feather])
def test_arrow_rows_are_whole_and_gain_no_fields_from_each_other(tmp_path, write):
    user = {"role": "user", "content": "q"}
    written = [
        {"messages": [user, call("weather", city="Oslo")], "more": {"a": [[1], []]}},
        {"messages": [user, call("events", day=3, near={"x": 0})], "more": None},
        {"messages": [user, call("now")], "more": {"b": False}},
    ] * 100
    write(pa.Table.from_pylist(written), tmp_path / "a")
    assert whole_rows(tmp_path / "a") == written


def test_arrow_types_become_those_of_json(tmp_path):
    columns = {
        "prompt": (pa.array([b"q"]), "q"),
        "kind": (pa.array(["sum"]).dictionary_encode(), "sum"),
        "day": (pa.array(["2020-01-02"]).cast(pa.date32()), "2020-01-02"),
        "price": (pa.array(["2.50"]).cast(pa.decimal128(4, 2)), "2.50"),
        "counts": (pa.array([{"a": 1}], pa.map_(pa.string(), pa.int8())), {"a": 1}),
        "tools": (pa.array(['[{"a": null}]'], pa.json_()), [{"a": None}]),
        "image": (pa.array([{"bytes": b"\x89PNG", "path": "a.png"}]), {"path": "a.png"}),
    }
    arrays = {name: array for name, (array, _) in columns.items()}
    pq.write_table(pa.table(arrays | {"sound": [b"\xff"]}), tmp_path / "a")
    assert whole_rows(tmp_path / "a") == [{name: value for name, (_, value) in columns.items()}]


@pytest.mark.parametrize(
    "pack", [bz2.compress, lzma.compress, lambda data: pa.compress(data, "zstd", asbytes=True)]
)
def test_other_compressions_and_their_joined_files(load, pack):
    assert load("a", pack(JSONL.encode()) * 2) == EXPECTED * 2
    assert load("a", pack(PARQUET)) == EXPECTED


PROMPTS = ["[Easy] Add 1, 2 and 3.", 'Say "hi"; then\tstop', "Problem", "{x} größer?"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(PROMPTS)),
        ("a.TXT", "\ufeff" + " \r\n\r\n".join(PROMPTS)),
        ("a.json", json.dumps(PROMPTS)),
        ("a.txt", json.dumps(PROMPTS, indent=1)),
        ("a.json", json.dumps({"version": 1, "prompts": PROMPTS})),
        ("a.jsonl", "\n".join(map(json.dumps, PROMPTS))),
        ("a.json", pd.DataFrame({"prompt": PROMPTS}).to_json()),
    ],
)
def test_bare_texts_are_prompts(load, name, text):
    assert load(name, text) == [Problem.from_text(prompt) for prompt in PROMPTS]


def test_rows_of_nested_columns_are_not_taken_for_a_table(load):
    row = json.dumps({"q": {"en": "a", "fr": "b"}, "note": {"en": "c", "fr": "d"}})
    assert load("a.jsonl", f"{row}\n{row}", prompt_key="q.fr") == [Problem.from_text("b")] * 2


def test_a_gap_in_a_pandas_column_leaves_whole_numbers_whole(load):
    text = pd.DataFrame({"prompt": ["a", "b"], "answer": [5, None]}).to_json()
    assert [problem.answer for problem in load("a.json", text)] == ["5", None]


@pytest.mark.parametrize(
    "typed",
    [
        *(r"\frac12", r"\boxed{}", r"\begin{cases}", r"\beta", r"2 \times 3", r"\theta"),
        *(r"(x\right)", r"\rho", r"\nabla f", r"5 \text{ cm}", r"x \neq 0", r"if a\neq b."),
        *(r"$\nu$", r"$x \to y^2$", r"$1 + \tan x$", r"n \to 0", r"\\sqrt2 + \frac12"),
        *(r"\triangle ABC", r"\tfrac12", r"\sqrt2", r"\underline{a}", r"a \\\frac12"),
    ],
)
def test_latex_with_one_backslash_is_refused(load, typed):
    row = f'{{"messages": [{{"role": "user", "content": "{typed}"}}]}}'
    for text in (row, f"[{row}]", f'{{"data": [{row}]}}'):
        with pytest.raises(UserError, match=r"line 1: .*Write each backslash twice"):
            load("a.json", text)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "Let\nu = 3\nv = 4",
            "x = S()\neq = Eq(x, 1)\neq1 = 2",
            "if a:\n\text = b\n\top = c\n\tfrac = d",
        ),
        *("It costs $5.\ne costs $6.", "1\tan apple\n\to Item", "a)\ni) b\r\nright\ntimes"),
        *("$$\nu = 3\n$$", "$a$\nu is $b$", "end.\fChapter 2", r"\frac{1}{2} \neq \times \\ne"),
    ],
)
def test_honest_tabs_and_newlines_stay(load, text):
    row = {"prompt": text, "unused": "\frac"}
    assert load("a.jsonl", json.dumps(row)) == [Problem.from_text(text)]


def test_what_unpacks_to_far_more_than_data_does_is_refused(load, monkeypatch):
    with pytest.raises(UserError, match="1,000 times its size"):
        load("a.zst", pa.compress(b" " * 10**6 + b"\n", "zstd", asbytes=True) * 5000)
    monkeypatch.setattr(rows, "MAX_BLANK_LINES", 99)
    for text in ("\n" * 100 + JSONL, JSONL + "\n" * 100):
        with pytest.raises(UserError, match="blank lines from here on"):
            load("a.jsonl", text)


def test_tables_that_are_padded_joined_or_of_one_column(load):
    expected = [Problem.from_text("a, b", "1"), Problem.from_text("c", "2")]
    assert load("a.csv", 'prompt, answer\n"a, b", 1\nc , 2 \n') == expected
    assert load("a.csv", 'prompt,answer\n"a, b",1\n,\nprompt,answer\nc,2,\n') == expected
    assert load("a.csv", "prompt\na; b\n") == [Problem.from_text("a; b")]


@pytest.mark.parametrize("chunk", [7, 16, 61])
def test_a_json_array_is_the_same_wherever_its_chunks_end(load, monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    padded = [row | {"more": [True, None, -1.5e-3, "\U0001f600"]} for row in ROWS]
    assert load("a.json", json.dumps(padded * 9, indent=1)) == EXPECTED * 9


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.json", '[\n{"prompt": "a"},\n\n{"text": "b"}]', "line 4: there is no prompt"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt":\n b}]', "line 4: not valid JSON"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: .*comma"),
        ("a.json", '[\n{"prompt": "a"},\n', "line 3: not valid JSON"),
        ("a.json", "[" * 100_000, "line 1: .*100 levels"),
        ("a.json", "[]", "is empty"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "line 1: .*100 levels"),
        ("a.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "line 1: not valid JSON"),
        ("a.csv", 'prompt,answer\n"a\nb",1\n1, or 2,3\n', "line 4: .*3 cells.*quotes"),
        ("a.csv", "prompt,answer\na,1\nExported today\n", "line 3: .*1 cells"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quote is not closed"),
        ("a.csv", "prompt,answer\na,1\n,2\n", "line 3: there is no prompt"),
        ("a.csv", b"prompt\na\ncaf\xe9\n", "line 3: this is not UTF-8"),
        ("a.csv", "prompt,answer,Answer\na,1,2\n", 'line 1: two columns are named "answer"'),
        ("a.csv", "text,label\na,1\n", "'text,label'.*data.prompt_key"),
        ("a.parquet", parquet(pa.table({"prompt": ["a", None]})), "row 2: there is no prompt"),
        ("a.parquet", parquet(pa.table({"text": ["a"]})), "no prompt .*text"),
        ("a.parquet", PARQUET[:-20], "copy it again"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "copy it again"),
        ("a.jsonl.zst", pa.compress(JSONL.encode(), "zstd", True)[:-9], "copy it again"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-20], "copy it again"),
        ("a.xlsx", b"PK\x03\x04rest", "copy it again"),
        ("a.tar", bytes(257) + b"ustar\0", "Unpack it"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.jsonl", '["q", "a"]\n["r", "b"]', "line 2: .*second array"),
        ("a.csv", "```csv\nprompt\na\n```", "Markdown fence"),
        ("a.jsonl", "// Sums\n" + JSONL, "line 1: .*Remove the comment"),
        ("a.jsonl", '{"prompt": "a", }', "line 1: .*Remove the comma"),
        ("a.jsonl", '{"story": "s", "questions": ["a"]}\n' * 2, "line 1: there is no prompt"),
        ("a.json", '["a",\n5]', "line 2: not a JSON object"),
        ("a.txt", b"a\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.txt", "2 + 3?\t5\n4 + 4?\t8\n", "line 1: no header"),
        ("a.txt", "a\nb\n\nc\nd\n\ne\nf\n", "line 1: .*a line or a paragraph"),
        ("a.pkl", pickle.dumps(ROWS), "pickle"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_named_with_its_place(load, name, content, complaint):
    with pytest.raises(UserError, match=f"{name}.*{complaint}"):
        load(name, content)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "'),
        ("a.json", '[\n{"prompt": "'),
        ("a.csv", "prompt\n"),
    ],
)
def test_a_row_over_the_limit_is_refused_before_its_end(load, name, start):
    # Reading on to the end would meet the damage, and complain of that instead.
    damaged = gzip.compress((start + "x" * 2 * rows.MAX_ROW_CHARACTERS).encode(), 1)[:-100]
    with pytest.raises(UserError, match=r"line 2: .*16,000,000 characters"):
        load(f"{name}.gz", damaged)


def test_skipped_rows_are_counted_by_cause(tmp_path, caplog):
    path = tmp_path / "a.jsonl"
    path.write_text(
        JSONL * 2 + 'oops\n{"prompt": ""}\n{"answer": 1}\n{"prompt": "求 x"}\n', "utf-8"
    )
    data = schema.Data(str(path), skip_broken_rows=True, drop_duplicates=True, english_only=True)
    assert loading.load(data) == EXPECTED
    assert "(duplicate: 4, no prompt: 2, broken: 1, not English: 1)" in caplog.text
    assert "a.jsonl, line 9" in caplog.text


@pytest.mark.parametrize("total", ["Total,13", "Grand total:,", 'TOTAL,"$1,300.50"'])
def test_a_closing_row_of_totals_is_no_prompt(load, total):
    text = f"prompt,answer\n2+3?,5\n{total}\n\n"
    with pytest.raises(UserError, match=r"line 3: .*totals.*Remove"):
        load("a.csv", text)
    assert load("a.csv", text, skip_broken_rows=True) == [Problem.from_text("2+3?", "5")]


@pytest.mark.parametrize("last", ["Total,gesamt", "Total of 2 and 3?,5", "total,5\nsum,3"])
def test_a_prompt_may_say_total(load, last):
    prompts = [problem.text for problem in load("a.csv", f"prompt,answer\n{last}\n")]
    assert prompts == [line.partition(",")[0] for line in last.splitlines()]


def test_a_glob_reads_files_in_order_of_name(tmp_path):
    for number in (2, 0, 1):
        tiny.write_jsonl(tmp_path / f"part[{number}].jsonl", ROWS[number : number + 1])
    assert loading.load(schema.Data(f"{tmp_path}/**/part*")) == EXPECTED[:3]
    assert loading.load(schema.Data(f"{tmp_path}/part[1].jsonl")) == EXPECTED[1:2]
    with pytest.raises(UserError, match=r"eval\.sources is .*matches no file"):
        loading.load(schema.Data(f"{tmp_path}/*.csv"), "eval.sources")


class Bucket(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))


def test_cloud_storage_by_path_and_by_glob(monkeypatch):
    bucket = Bucket(global_store=False, skip_instance_cache=True)
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **_: {"gs": bucket}[protocol])
    bucket.pipe({"gs://b/d/1.parquet": PARQUET, "gs://b/d/2.csv.gz": gzip.compress(b"prompt\nz")})
    assert loading.load(schema.Data("gs://b/d/1.parquet")) == EXPECTED
    assert loading.load(schema.Data("gs://b/d/*")) == [*EXPECTED, Problem.from_text("z")]
    bucket.pipe({"gs://b/d/README.md": b"# Sums", "gs://b/d2/a,b.txt": b"y"})
    both = [*EXPECTED, Problem.from_text("z"), Problem.from_text("y")]
    assert loading.load(schema.Data("gs://b/d,gs://b/d2/a,b.txt")) == both
    with pytest.raises(UserError, match="matches no file"):
        loading.load(schema.Data("gs://b/d/3.csv"))

    def refuse(*_, **__):
        raise PermissionError("Anonymous caller")

    monkeypatch.setattr(bucket, "_open", refuse)
    with pytest.raises(UserError, match=r"Anonymous caller.*gcloud auth"):
        loading.load(schema.Data("gs://b/d/1.parquet"))


AWKWARD = "It's \"{a} {b}\",\n'c' 'd' array([1], dtype=object) \\frac{1}{2}] é"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": AWKWARD}, {"role": "assistant", "content": "5"}]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "5"}]},
        {
            "messages": [
                {"id": 1, "role": role, "content": [{"text": "a"}, {"text": AWKWARD}]}
                for role in ("user", "assistant")
            ]
        },
        {"question": "q", "final_answer": ["$2$"]},
        {"question": "q", "final_answer": [r"$\frac{1}{2}$", "f'(x)", AWKWARD]},
        {"question": "q", "reward_model": {"ground_truth": ["1", "2"]}},
    ],
)
def test_a_table_saved_by_pandas_gives_the_problems_of_its_parquet(load, row):
    content = pa.Table.from_pylist([row])
    expected = load("a.parquet", parquet(content))
    assert expected[0].answer
    # pandas writes each cell's str(), and a list that it read from parquet is a numpy array.
    for cells in (row.values(), [column.to_numpy()[0] for column in content.columns]):
        text = io.StringIO()
        csv.writer(text).writerows([["", *row], [0, *cells]])
        assert load("a.csv", text.getvalue()) == expected


@pytest.mark.parametrize("answer", ["[1, 2]", "[1,2)", "[2.50]", "[a, b]", r"['\frac12']", "[]"])
def test_a_typed_interval_or_list_stays_as_typed(load, answer):
    assert load("a.csv", f'prompt,answer\nq,"{answer}"\n') == [Problem.from_text("q", answer)]


@pytest.mark.parametrize(
    "text",
    [
        "task,result,type\n2+3?,5,question\n4+4?,8,sum\n",
        "task,result,type,\n2+3?,5,sum,\n4+4?,,question,\n1+1?,2,sum,\n",
        ",task,result,type\n0,2+3?,5,question\n1,4+4?,8,sum\n",
        "task,from,to\n2+3?,question,answer\n4+4?,sum,total\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(load, text):
    with pytest.raises(UserError, match=r"line 1: this looks like the header.*data\.prompt_key"):
        load("a.csv", text)
    assert load("a.csv", text, prompt_key="task")[0].text == "2+3?"


@pytest.mark.parametrize("title", ["Title,,", ",Title,", "Author,Al,", "Week 3, set B"])
def test_a_title_does_not_hide_the_header(load, title):
    assert load("a.csv", f"{title}\nid,question,level\n1,q,2\n") == [Problem.from_text("q")]
