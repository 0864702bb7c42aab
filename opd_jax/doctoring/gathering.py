"""Has each writer respond as it would in training, and scores and grades what they wrote."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from opd_jax import hosts
from opd_jax.data.examples import Example
from opd_jax.doctoring import thresholds
from opd_jax.doctoring.case import Case, Gathered, Response
from opd_jax.doctoring.running import Runner
from opd_jax.errors import UserError
from opd_jax.evaluation import attempts, games, shared_grading
from opd_jax.grading import Attempt, GraderPool
from opd_jax.models.pair import Member
from opd_jax.sampling import episodes, rewrites
from opd_jax.step import turns, writing

# Of randomness. The teacher keeps its own after a prefix, which pairs its responses more closely.
_STREAMS = {"student": 2**31 - 3, "teacher": 2**31 - 4}


class Gatherer:
    def __init__(self, case: Case, runner: Runner, graders: GraderPool) -> None:
        self._case, self._runner, self._graders = case, runner, graders

    def __call__(self) -> Gathered:
        case = self._case
        by_writer = {"student": self._turns()} if case.setup.environment else self._responses()
        scored = by_writer[case.scored_writer]
        shares_prompts = not case.setup.environment and case.scored_writer in ("student", "teacher")
        self._runner.score(
            scored, case.samples if shares_prompts else 1, case.objective.needs_teacher
        )
        if (own := by_writer.get("student")) and own is not scored:
            self._runner.score(own, case.samples, by_teacher=False)  # To check the sampler.
        return Gathered(by_writer, self._continuations(by_writer))

    def _responses(self) -> dict[str, list[Response]]:
        case, by_writer = self._case, {}
        numbered, writers = list(enumerate(case.examples)), writing.writers(case.settings)
        if case.has_teacher or writing.student_samples(case.settings):
            by_writer["student"] = self._write(case.student, numbered, case.samples, "student")
        if case.has_teacher:
            by_writer["teacher"] = self._write(case.teacher, numbered, case.samples, "teacher")
        if "rewrite" in writers:
            by_writer["rewrite"] = self._rewrites(by_writer["student"])
        if "data" in writers:
            given = [Response(n, e, [], False, e.problem.response or "") for n, e in numbered]
            by_writer["data"] = [self._in_student_ids(r, is_data=True) for r in given]
        if case.setup.pair.tables.translation:
            for writer in {"teacher", "rewrite"} & {*writers}:
                by_writer[writer] = list(map(self._in_student_ids, by_writer[writer]))
        return by_writer

    def _write(
        self,
        member: Member,
        numbered: Sequence[tuple[int, Example]],
        samples: int,
        label: str,
        starts: Sequence[list[int]] = (),
    ) -> list[Response]:
        """Graded responses. Each problem's begin with its entry of `starts`."""
        role, starts = member.chat.role, starts or [[]] * len(numbered)
        prompts = [
            [*getattr(example, f"{role}_ids"), *start]
            for (_, example), start in zip(numbered, starts, strict=True)
        ]
        responses = []
        written = self._runner.write(role, prompts, samples, _STREAMS[role], label)
        for row, (ending, truncated, logprobs_T) in enumerate(written):
            ids = starts[row // samples] + ending
            text = member.chat.response_text(ids, truncated)
            responses.append(
                Response(
                    *numbered[row // samples], ids, truncated, text, sampler_logprobs_T=logprobs_T
                )
            )
        self._grade(member, responses)
        return responses

    def _grade(self, member: Member, responses: Sequence[Response]) -> None:
        submitted: dict[tuple[int, ...], Attempt] = {
            (row,): attempts.attempt(member.chat, r.example.problem, r.ids, r.truncated)
            for row, r in enumerate(responses)
            if attempts.is_covered(r.example.problem, self._case.graded)
        }
        if submitted:
            grades = shared_grading.by_key(self._graders, submitted, hosts.Channel("doctor"))
            for (row,), grade in grades.items():
                responses[row].grade = grade

    def _in_student_ids(self, response: Response, is_data: bool = False) -> Response:
        case, chat, stops = self._case, self._case.student.chat, self._case.setup.pair.stop_ids
        if is_data:
            (ids,) = chat.encode_turns([response.example.response], stops)
        else:
            (ids,) = chat.encode_responses([response.text], stops)
        if response.truncated and len(ids) > 1:
            ids.pop()
        truncated = response.truncated or len(ids) > case.cap
        return dataclasses.replace(response, ids=ids[: case.cap], truncated=truncated)

    def _rewrites(self, drafts: Sequence[Response]) -> list[Response]:
        case, settings = self._case, self._case.settings
        rewriter = rewrites.Rewriter(
            case.teacher.chat,
            settings.responses.rewrite_template,
            rewrites.prompt_cap(settings, case.setup.prompts.longest[1]),
        )
        numbered = [(draft.number, rewriter(draft.example, draft.text)) for draft in drafts]
        return self._write(case.teacher, numbered, 1, "rewriting")

    def _continuations(self, by_writer: dict[str, list[Response]]) -> dict[float, list[Response]]:
        """Only where the teacher has accuracy to lose."""
        case, continued = self._case, {}
        right = [r.grade.correct for r in by_writer.get("teacher", ()) if r.grade]
        if not (case.wants_prefixes and right and np.mean(right) >= thresholds.USEFUL_LEAD):
            return {}
        drafts = [response for response in by_writer["student"] if response.grade]
        for share in thresholds.PREFIX_SHARES:
            starts = [r.ids[: int(share * (len(r.ids) - (not r.truncated)))] for r in drafts]
            if case.setup.pair.tables.translation:
                texts = list(map(case.student.chat.decode, starts))
                starts = case.teacher.chat.tokenizer(texts, add_special_tokens=False)["input_ids"]
            numbered = [(draft.number, draft.example) for draft in drafts]
            label = f"teacher after {share:.0%} of a response"
            continued[share] = self._write(case.teacher, numbered, 1, label, starts)
        return continued

    def _turns(self) -> list[Response]:
        """The first turns of up to a step's episodes."""
        case, settings, setup = self._case, self._case.settings, self._case.setup
        count, limit = (
            min(settings.doctor.problems, settings.rollout.rows),
            settings.data.max_prompt_tokens,
        )
        sampling = dataclasses.replace(
            settings.rollout, prompts=count, group_size=1, max_new_tokens=case.cap
        )
        writer = turns.TurnWriter(
            settings, sampling, limit, setup.mesh, setup.dtype, settings.precision.int8_cache
        )
        write = writer.for_step(self._runner.student, self._runner.tables, step=0)
        most, chat = min(settings.doctor.turns, settings.environment.max_turns), case.student.chat
        with games.open_pool(settings.environment) as pool:
            player = episodes.Player(pool, chat, case.teacher.chat, most, limit)
            played = player.play(episodes.training_seeds(settings.seed, 1, count, 1), write)
        if not played.moves:
            raise UserError(f"None of {count} episodes had a turn. Raise doctor.problems.")
        return [
            Response(
                number,
                move.example,
                move.ids_T.tolist(),
                move.truncated,
                chat.response_text(move.ids_T.tolist(), move.truncated),
                is_valid=move.answer.valid,
                sampler_logprobs_T=move.logprobs_T,
            )
            for number, episode in enumerate(played.episodes)
            for move in episode.moves
        ]
