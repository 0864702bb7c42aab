"""A run writes these for people to read: metrics, events and responses."""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opd_jax import hosts, keeping, storage
from opd_jax.data.examples import Example
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation.responses import Response
from opd_jax.step.learn import StepOutputs
from opd_jax.storage import json_lines, read_json_lines, write_whole
from opd_jax.text import vocabulary
from opd_jax.text.chat import ChatFormat
from opd_jax.tracking import wandb_run
from opd_jax.tracking.events import Events
from opd_jax.workdir.record import RunRecord


class Logs:
    """Opening them sets aside whatever came after `resumed_step`, since those steps run again."""

    def __init__(
        self, workdir: Path, chat: ChatFormat, resumed_step: int, record: RunRecord
    ) -> None:
        self._workdir, self._chat = workdir, chat
        # The step that "before training" means: 0, or a fork's.
        self.first_step = record.first_step
        self._metrics_path = workdir / "metrics.jsonl"
        self.history: list[dict[str, Any]] = hosts.from_first(self._rewind, resumed_step)
        self._events: Events | None = None
        if not hosts.index():
            others = wandb_run.writers(workdir, record)
            self._events = Events(workdir, record.settings.log.tensorboard, others)

    @functools.cached_property
    def _tokens(self) -> vocabulary.Vocabulary:
        return vocabulary.token_bytes(self._chat.tokenizer)

    def _rewind(self, step: int) -> list[dict[str, Any]]:
        rows = read_json_lines(self._metrics_path) if step else []
        history = [row for row in rows if row["step"] <= step]
        why = f"the run goes on from step {step}"
        keeping.write(self._metrics_path, json_lines(history), loses=why)
        evaluations = [path for path in self._workdir.glob("eval/*") if path.is_dir()]
        ahead = [
            path
            for path in (*self._workdir.glob("rollouts/*.jsonl"), *evaluations)
            if path.name.removesuffix(".jsonl").isdecimal() and int(path.stem) > step
            # An evaluation that was interrupted continues when its step comes again.
            if not any(map(folders.is_unfinished, (path, *path.glob("*"))))
        ]
        keeping.set_aside(ahead, why)
        return history

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """A second call for the latest step adds to its line."""
        line = json_lines([{"step": step, **scalars}])
        if self.history and self.history[-1]["step"] == step:
            before, self.history[-1] = self.history[-1], self.history[-1] | json.loads(line)
            if not before.items() <= self.history[-1].items():
                why = f"step {step} has been evaluated again"
                keeping.set_aside([self._metrics_path], why, by=storage.copy)
            write_whole(self._metrics_path, json_lines(self.history))
        else:
            storage.append(self._metrics_path, line)
            self.history.append(json.loads(line))
        if self._events:
            self._events.writer.write_scalars(step, scalars)
            self._events.upload(only_if_due=True)

    def responses(
        self, outputs: StepOutputs, examples: Sequence[Example], notes: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Returns each row as it is saved: with its example, and the further fields in `notes`."""
        own, teacher_RT, rows = outputs.rows, outputs.teacher_logprobs_RT, []
        for row, (example, (ids, _)) in enumerate(zip(examples, own.responses(), strict=True)):
            real = row, slice(len(ids))
            rows.append(
                {
                    "prompt": self._chat.decode(example.student_ids),
                    "response": self._chat.decode(ids),
                    "answer": example.problem.answer,
                    "prompt_ids": example.student_ids,
                    "teacher_prompt_ids": example.teacher_ids,
                    "response_ids": ids,
                    "tokens": vocabulary.pieces(self._tokens, ids),
                    "loss_mask": outputs.loss_mask_RT[real].astype(int).tolist(),
                    "teacher_logprobs": None if teacher_RT is None else teacher_RT[real].tolist(),
                    "student_logprobs": own.logprobs_RT[real].tolist(),
                    **{name: x_R[row].item() for name, x_R in own.extras.items() if x_R.ndim == 1},
                    **notes[row],
                }
            )
            for name in sorted({"age", "drift", "importance"} & own.extras.keys()):
                rows[-1][name] = own.extras[name][real].tolist()
            if own.alignment:
                teacher_ids, spans = own.alignment.row(row)
                rows[-1] |= {"teacher_response_ids": teacher_ids, "teacher_spans": spans}
        return rows

    @hosts.first_only
    def write_rollout(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        write_whole(self._workdir / "rollouts" / f"{step}.jsonl", json_lines(rows))
        if self._events:
            lengths_R = np.array([len(row["response_ids"]) for row in rows])
            self._events.writer.write_histograms(step, {"rollout/lengths": lengths_R})
            sample = rows[0]["prompt"] + rows[0]["response"]
            self._events.writer.write_texts(step, {"rollout/sample": sample})

    @hosts.first_only
    def write_heldout(self, step: int, responses: Iterable[Response], task: str = "") -> None:
        rows = (
            {
                "problem": response.example.problem.asked,
                "response": self._chat.decode(response.ids),
                "answer": response.example.problem.answer,
                "kl": response.summed_kl / (response.compared_tokens or math.nan),
                "kl_tokens": response.compared_tokens,
                "truncated": response.truncated,
                "prompt_ids": response.example.student_ids,
                "teacher_prompt_ids": response.example.teacher_ids,
                "response_ids": response.ids,
            }
            | ({"teacher_response_ids": response.teacher_ids} if response.teacher_ids else {})
            for response in responses
        )
        path = self._heldout_path(step, task)
        keeping.write(path, json_lines(rows), loses=f"step {step} has been evaluated again")

    def read_heldout(self, step: int, task: str = "") -> list[dict[str, Any]]:
        return hosts.from_first(read_json_lines, self._heldout_path(step, task))

    def _heldout_path(self, step: int, task: str = "") -> Path:
        return folders.answers_path(self._workdir / "eval" / str(step) / task, folders.HELD_OUT)

    def flush(self) -> None:
        if self._events:
            self._events.upload()

    def close(self) -> None:
        if self._events:
            self._events.close()
