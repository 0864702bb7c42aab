"""Times the way from a large data file to the first step's prompts, and its added memory.

    python -m benchmarks.prompts [--rows 1000000] [--formats jsonl parquet]

The rows are generated, of about the size of a competition problem. The parquet file has verl's
layout and DAPO's instruction, and is read with the data settings of the math recipe.
"""

import argparse
import csv
import itertools
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import compare
from opd_jax.config import schema
from opd_jax.data import instructions, loading, overlap
from opd_jax.data.examples import prompt_pair
from opd_jax.data.prompt_set import PromptSet
from opd_jax.models import source
from opd_jax.text import chat
from opd_jax.text.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("jsonl", "json", "csv", "parquet")
SENTENCES = (
    "Let $ABC$ be a triangle whose sides are whole numbers.",
    "A shop sells pencils in boxes, and each box holds the same number.",
    "Suppose that $x^2 + y^2 = \\frac{7}{3}$ for positive real numbers $x$ and $y$.",
    "Two trains leave the station at noon, in opposite directions.",
)


def problems(count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for number in range(count):
        text = " ".join(rng.choices(SENTENCES, k=1 + int(rng.expovariate(0.3))))
        yield {"prompt": f"{text} Find the remainder of {number}.", "answer": str(number % 1000)}


def write(path: Path, count: int) -> None:
    rows = problems(count)
    if path.suffix == ".parquet":
        return write_verl(path, rows)
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            json.dump(list(rows), file, indent=2)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def write_verl(path: Path, rows: Iterator[dict[str, str]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    before, after = instructions.KNOWN[:2]
    verl_rows = (
        {
            "prompt": [{"role": "user", "content": f"{before}\n\n{row['prompt']}\n\n{after}"}],
            "reward_model": {"ground_truth": row["answer"], "style": "rule"},
        }
        for row in rows
    )
    chunks = iter(lambda: list(itertools.islice(verl_rows, 50_000)), [])
    pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, chunks)), path)


def measure(path: Path) -> str:
    tokenizer = load_tokenizer(source.open_model(MODEL).folder, MODEL)
    formats = [chat.ChatFormat(role, tokenizer, schema.Model()) for role in ("student", "teacher")]
    recipe = path.suffix == ".parquet"
    data = schema.Data(
        str(path),
        template="{problem}\n\nGive the final answer in \\boxed{}.",
        strip_instruction=recipe,
        english_only=recipe,
        drop_duplicates=recipe,
    )
    process, done = psutil.Process(), threading.Event()
    memory = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            memory.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    loaded = loading.load(data)
    read = time.perf_counter()
    prompts = PromptSet(loaded, *formats, schema.Settings(data=data))
    prompts.leave_out(overlap.identifying(overlap.keys(loaded[:1000])))
    prompts.digest()
    prompt_pair(prompts.for_step(1), prompts.longest)
    ready = time.perf_counter()
    done.set()
    return (
        f"{path.suffix[1:]:8} {path.stat().st_size / 1e6:4.0f} MB on disk: "
        f"{ready - started:.1f} s to the first batch ({read - started:.1f} s reading), "
        f"{(max(memory) - memory[0]) / 1e6:.0f} MB more at the peak, padded to {prompts.longest[0]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for suffix in arguments.formats:
            path = Path(folder) / f"prompts.{suffix}"
            # A new process for each job, so that none reuses memory that another has freed.
            compare.in_fresh_process(write, path, arguments.rows)
            print(compare.in_fresh_process(measure, path), flush=True)
            path.unlink()


if __name__ == "__main__":
    main()
