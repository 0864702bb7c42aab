"""Where a lab arm's mistakes lie: inside the teacher's top K, or where `topk` cannot see them.

It reads the arm's saved test responses, and scores them with transformers.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

from opd_jax.studies.lab import journeys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", default=["student", "topk"])
    parser.add_argument("--workdir", type=Path, default="runs/lab")
    parser.add_argument("--k", type=int, default=32)
    options = parser.parse_args()
    folder = options.workdir / "models" / "teacher" / "export"
    teacher = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    towns = torch.tensor([tokenizer.encode(f" {town}")[-1] for town in journeys.TOWNS])

    for arm in options.arms:
        responses, ranks = 0, []
        for path in (options.workdir / "arms" / arm).glob("seed-*/scores/land/eval/0/land.jsonl"):
            for row in map(json.loads, path.read_text().splitlines()):
                ids_T = torch.tensor(row["response_ids"])
                with torch.no_grad():
                    logits = teacher(torch.tensor([row["prompt_ids"] + row["response_ids"]])).logits
                logits_TV = logits[0, -len(ids_T) - 1 : -1]
                ranks_T = (logits_TV > logits_TV.gather(1, ids_T[:, None])).sum(1)
                # After its first wrong town, the teacher is on ground that it never saw.
                ranks += ranks_T[torch.isin(ids_T, towns) & (ranks_T > 0)][:1].tolist()
                responses += 1
        unseen = sum(rank >= options.k for rank in ranks)
        print(
            f"{arm}: of {responses} responses, {len(ranks) - unseen} first go wrong inside the "
            f"teacher's top {options.k}, and {unseen} outside"
        )


if __name__ == "__main__":
    main()
