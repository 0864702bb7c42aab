"""The evaluator samples, grades and scores the benchmarks, in training and in `eval` alike."""

import collections
import dataclasses
import hashlib
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opd_jax import hosts
from opd_jax.data import attempts, grader_identity
from opd_jax.data import examples as tokenised
from opd_jax.data.attempts import SharedGrades
from opd_jax.environments import Turn
from opd_jax.evaluation import games, scores
from opd_jax.evaluation.folder import SAMPLING, AnswerFolder
from opd_jax.evaluation.responses import Question, Responder, Response
from opd_jax.evaluation.suite import Benchmark
from opd_jax.grading import GraderPool, rewards
from opd_jax.ops import chunks
from opd_jax.sampling import generator, playing
from opd_jax.sampling.playing import Episode, Player
from opd_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)

DECODE_STEPS = "eval/decode_steps"

JsonRows = list[dict[str, Any]]


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def describe(benchmarks: Sequence[Benchmark]) -> dict[str, Any]:
    """Returns all that decides the responses, besides the models and the seed."""
    return {
        benchmark.name: {
            "problems": benchmark.size,
            "prompts_digest": digest(
                [benchmark.games.identity(), benchmark.settings.max_prompt_tokens]
            )
            if benchmark.games
            else tokenised.digest(benchmark.examples),
            "samples": benchmark.sampling.group_size,
            **{key: getattr(benchmark.sampling, key) for key in SAMPLING},
            "graded": benchmark.is_graded,
        }
        for benchmark in benchmarks
    }


def describe_grading(benchmarks: Sequence[Benchmark]) -> dict[str, Any]:
    """Returns what decides the grades of given responses."""
    return {
        benchmark.name: {
            "grader": grader_identity.label(benchmark.settings.grader),
            "references_digest": digest(
                [
                    *grader_identity.references(
                        (e.problem for e in benchmark.examples), benchmark.settings.grader
                    )
                ]
            ),
        }
        for benchmark in benchmarks
    }


def metric_names(benchmarks: Sequence[Benchmark]) -> list[str]:
    """Lists the scores that an evaluation with a teacher will give."""
    by_source = {}
    for benchmark in benchmarks:
        row: dict[str, Any] = {"response_ids": [0], "truncated": False}
        row |= {"correct": True} if benchmark.is_graded else {"kl": 0, "kl_tokens": 1}
        if benchmark.games:
            row = Episode(0, Turn()).outcome() | {"turns": 1}
        by_source[benchmark.name] = _estimates(benchmark, [[row] * benchmark.sampling.group_size])
    return [
        f"eval/{s}/{name}" for s, names in scores.with_mean(by_source).items() for name in names
    ]


def reward_names(benchmarks: Sequence[Benchmark]) -> list[str]:
    """Lists the mean rewards that a user's grader adds. Its parts are not known beforehand."""
    names = [b.name for b in benchmarks if b.settings.grader and b.is_graded and not b.games]
    return [f"eval/{name}/{rewards.REWARD}" for name in names + [scores.MEAN] * (len(names) > 1)]


def _estimates(benchmark: Benchmark, problems: Sequence[Sequence[scores.Row]]) -> scores.Estimates:
    played = benchmark.games
    longest = played.settings.max_turns if played else benchmark.sampling.max_new_tokens
    return {name: own.estimate() for name, own in scores.of_problems(problems, longest).items()}


@dataclasses.dataclass(frozen=True)
class Evaluator:
    benchmarks: Sequence[Benchmark]
    chat: ChatFormat
    graders: GraderPool
    task: str = ""
    title: str = "Scores"

    def __call__(
        self,
        respond: Responder,
        path: Path,
        record: Mapping[str, Any],
        progress: Callable[[str, int, int], None],
        others: Sequence[Question] = (),
    ) -> tuple[dict[str, float], list[Response]]:
        """Returns the metrics, and the responses to `others`, which wait in the same queue.

        It continues what `path` holds, if `record["digest"]` says that it is this evaluation.
        `progress` is told a source's name, and how many of how many of its problems are done.
        """
        sources, grading = describe(self.benchmarks), describe_grading(self.benchmarks)
        folder = AnswerFolder(path, {**record, "sources": sources, "grading": grading})
        answers, responses = self._answer(respond, folder, progress, others)
        by_source = {}
        counts: dict[str, float] = {}
        for benchmark in self.benchmarks:
            rows = (
                self._play(benchmark, respond, folder, progress)
                if benchmark.games
                else answers[benchmark.name]
            )
            folder.replace(benchmark.name, rows)
            by_source[benchmark.name] = _estimates(benchmark, scores.by_problem(rows))
            counts |= _counts(benchmark, rows)
        by_source = scores.with_mean(by_source)
        title = f"{self.title} of the task {self.task}" if self.task else self.title
        _log.info("%s, with 95%% intervals over problems:\n%s", title, scores.as_table(by_source))
        metrics = scores.as_metrics(by_source) | counts | {DECODE_STEPS: folder.decode_steps}
        folder.finish(metrics)
        return metrics, responses

    def _play(
        self,
        benchmark: Benchmark,
        respond: Responder,
        folder: AnswerFolder,
        progress: Callable[[str, int, int], None],
    ) -> JsonRows:
        assert benchmark.games and benchmark.settings.max_prompt_tokens
        name, count, environment = benchmark.name, benchmark.size, benchmark.games.settings
        samples, limit = benchmark.sampling.group_size, benchmark.settings.max_prompt_tokens
        size = chunks.even_size(count, benchmark.sampling.prompts)
        sampling = dataclasses.replace(benchmark.sampling, prompts=size)
        rows = folder.resume(name, samples, count, whole_batches=size)
        with playing.open_pool(environment, games.eval_options(environment)) as pool:
            player = Player(pool, self.chat, None, environment.max_turns, limit)
            for first in range(len(rows) // samples, count, size):
                progress(name, first, count)
                hosts.stop_if_asked()
                seeds = [
                    game for game in range(first, min(first + size, count)) for _ in range(samples)
                ]
                played = hosts.interruptible(
                    player.play, seeds, respond.generator, sampling, len(rows)
                )
                new = [
                    {"index": episode.seed, "sample": place % samples}
                    | episode.outcome()
                    | {"moves": games.transcript(episode, self.chat)}
                    for place, episode in enumerate(played.episodes)
                ]
                folder.append({name: new}, int(played.decoded.passes))
                rows += new
        progress(name, count, count)
        return rows

    def _answer(
        self,
        respond: Responder,
        folder: AnswerFolder,
        progress: Callable[[str, int, int], None],
        others: Sequence[Question],
    ) -> tuple[dict[str, JsonRows], list[Response]]:
        """Answers all the sources' problems in one queue, and saves responses as they finish."""
        benchmarks = [benchmark for benchmark in self.benchmarks if not benchmark.games]
        rows = {b.name: folder.resume(b.name, b.sampling.group_size, b.size) for b in benchmarks}
        # Saved answers are graded again, since the grader or the references may have changed.
        grading = [self._grade(benchmark, rows[benchmark.name]) for benchmark in benchmarks]
        asked = [(b, question) for b in benchmarks for question in _questions(b, rows[b.name])]

        def show() -> None:
            done = {b.name: len(rows[b.name]) // b.sampling.group_size for b in benchmarks}
            unfinished = [b for b in benchmarks if done[b.name] < b.size]
            for benchmark in unfinished[:1] or benchmarks[-1:]:
                progress(benchmark.name, done[benchmark.name], benchmark.size)

        show()
        responses: dict[int, Response] = {}
        for finished, passes in respond([*(question for _, question in asked), *others]):
            responses |= {index: own for index, own in finished.items() if index >= len(asked)}
            new: dict[str, JsonRows] = {benchmark.name: [] for benchmark in benchmarks}
            for index in sorted(finished.keys() - responses.keys()):
                (benchmark, question), response = asked[index], finished[index]
                if not math.isfinite(response.summed_kl):
                    raise generator.not_finite("teacher")
                has_kl = question.wants_kl and respond.teacher is not None
                new[benchmark.name].append(self._row(response, *question.stream[1:], has_kl))
            folder.append(new, passes)
            for *_, grades in grading:
                grades.check()  # A broken grader is told now, and not hours later.
            for benchmark in (benchmark for benchmark in benchmarks if new[benchmark.name]):
                rows[benchmark.name] += new[benchmark.name]
                grading.append(self._grade(benchmark, new[benchmark.name]))
            show()
        for benchmark in benchmarks:
            # All together, or a failed response's reward would depend on when it finished.
            own = [(graded, grades) for name, graded, grades in grading if name == benchmark.name]
            all_grades = rewards.settled([grade for _, grades in own for grade in grades.result()])
            all_rows = (row for graded, _ in own for row in graded)
            for row, grade in zip(all_rows, all_grades, strict=True):
                row |= attempts.saved(grade, benchmark.settings.grader)
        in_order = {
            name: sorted(own, key=lambda row: (row["index"], row["sample"]))
            for name, own in rows.items()
        }
        return in_order, [responses[index] for index in sorted(responses)]

    def _row(self, response: Response, index: int, sample: int, has_kl: bool) -> dict[str, Any]:
        example = response.example
        row = {
            "index": index,
            "sample": sample,
            "problem": example.problem.text,
            "prompt": self.chat.decode(example.student_ids),
            "response": self.chat.decode(response.ids),
            "truncated": response.truncated,
            "prompt_ids": example.student_ids,
            "response_ids": response.ids,
        }
        if has_kl:
            tokens = response.compared_tokens
            row |= {"kl": response.summed_kl / (tokens or math.nan), "kl_tokens": tokens}
        return row

    def _grade(self, benchmark: Benchmark, rows: JsonRows) -> tuple[str, JsonRows, SharedGrades]:
        graded, submitted = [], []
        for row in rows:
            problem = benchmark.examples[row["index"]].problem
            row["answer"] = problem.answer
            attempts.forget_grade(row)
            if benchmark.grades(problem):
                graded.append(row)
                submitted.append(
                    attempts.attempt(self.chat, problem, row["response_ids"], row["truncated"])
                )
        grades = SharedGrades(self.graders, submitted, hosts.Channel("scores"))
        return benchmark.name, graded, grades


def _questions(benchmark: Benchmark, saved: JsonRows) -> list[Question]:
    answered, wants_kl = {(row["index"], row["sample"]) for row in saved}, not benchmark.is_graded
    return [
        Question(example, benchmark.sampling, (generator.BENCHMARK_STREAM, index, sample), wants_kl)
        for index, example in enumerate(benchmark.examples)
        for sample in range(benchmark.sampling.group_size)
        if (index, sample) not in answered
    ]


def _counts(benchmark: Benchmark, rows: JsonRows) -> dict[str, float]:
    if benchmark.games:
        ended = {"games": benchmark.size} | playing.losses(rows)
        return {f"eval/{benchmark.name}/{name}": count for name, count in ended.items()}
    counts = {
        "problems": len(benchmark.examples),
        "skipped": len(benchmark.problems) - len(benchmark.examples),
    }
    if benchmark.is_graded:
        statuses = collections.Counter(row["status"] for row in rows)
        counts |= {name: statuses[name] for name in ("no_answer", "unfinished", "timeout", "error")}
        counts["ungraded"] = statuses[None]
        remarks = {
            "gave no clear answer, or none in the form that the prompt asks for": "no_answer",
            "ran out of tokens before an answer, or never closed their reasoning": "unfinished",
            "took over eval.grade_seconds to grade, and count as wrong": "timeout",
            "could not be graded, and count as wrong": "error",
            "have no reference, and are left out of the accuracy": "ungraded",
        }
        for remark, name in remarks.items():
            if counts[name]:
                _log.info(
                    "%s: %d of %d responses %s.", benchmark.name, counts[name], len(rows), remark
                )
    return {f"eval/{benchmark.name}/{name}": count for name, count in counts.items()}
