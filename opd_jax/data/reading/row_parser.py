"""Finds the columns that hold a row's prompt, its answer and the rest, and makes its problems."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from opd_jax.config import templates
from opd_jax.config.schema import Data
from opd_jax.data.problem import Message
from opd_jax.data.problem_table import ProblemTuple
from opd_jax.data.reading import cells, choices, columns, conversations, questions
from opd_jax.data.reading.columns import Place, column_name
from opd_jax.data.reading.questions import QuestionBuilder, Row, WholeQuestion
from opd_jax.data.reading.rows import EXAMPLE, BadRow
from opd_jax.grading.references import final_answer

# A final answer, and the reference that it came from.
_Answer = tuple[str | choices.Numbered | None, str | None]

# So many rows with the same columns are searched for unread text.
_ROWS_SEARCHED = 100
_OPTION_KEYS = (*choices.KEYS, *columns.ANSWER, *choices.LATER_KEYS)
# In these, several boxes are steps on the way to the last.
_WORKED = ("solution", *columns.RESPONSE)


@dataclasses.dataclass
class _Plan:
    """Says where to look in the rows that have the same columns, as nearly all of a file's do."""

    prompt: list[Place]
    answer: list[Place]
    answer_beside_options: list[Place]
    output: list[Place]
    response: list[Place]
    reasoning: list[Place]
    privileged: dict[str, list[Place]]
    named: dict[str, list[Place]]
    # The columns that nothing above reads, and that the settings do not set aside.
    others: list[str]
    is_plain: bool
    # By the prompt's column, or "" for none: the parts among the others.
    parts_by_prompt: dict[str, questions.Parts]
    searches_left: int = _ROWS_SEARCHED


class RowParser:
    """Turns the rows of one source into problems.

    `setting` is the key that named the source. Messages name it, and the keys beside it.
    """

    def __init__(self, settings: Data, setting: str, responses: bool = False) -> None:
        self.setting, self.section = setting, setting.rpartition(".")[0]
        self.builder = QuestionBuilder(settings, self.section)
        self.answers = choices.AnswerLetters()
        prompt_key, answer_key = column_name(settings.prompt_key), column_name(settings.answer_key)
        ignored = set(map(column_name, settings.ignore_columns))
        usual = tuple(key for key in columns.PROMPT_OR_STEM if key not in ignored)
        self._prompt_keys = (prompt_key,) if prompt_key else usual
        self._answer_key = answer_key
        self._answer_keys = (answer_key,) if answer_key else columns.ANSWER
        self._privileged_keys = settings.privileged_columns
        self._responses, self._response_key = responses, column_name(settings.response_key)
        usual = (*columns.RESPONSE, *columns.CONVERSATION)
        self._response_keys = (self._response_key,) if self._response_key else usual
        # These never join the prompt unasked. Above all, the student must not read the teacher's.
        privileged = map(column_name, self._privileged_keys)
        self._set_aside = {*ignored, *privileged, answer_key, self._response_key}
        self._plan = functools.lru_cache(self._new_plan)
        self._every_turn = settings.every_turn
        self._prompt_columns = columns.outermost([*self._prompt_keys, *self.builder.template_keys])
        self.answer_columns = columns.outermost(self._answer_keys)
        known = (*self._response_keys * responses, *questions.PART_COLUMNS, *self._set_aside - {""})
        known += tuple(map(column_name, templates.places(settings.template)))
        self._columns = self._prompt_columns | self.answer_columns | columns.outermost(known)
        self.answer_column_seen = False
        self.prompt_fix = (
            f"{self.section}.prompt_key is {settings.prompt_key!r}: set it to the prompt's column."
            if prompt_key
            else f"Name it prompt, as in {EXAMPLE}, or set {self.section}.prompt_key to its name."
        )

    def uses(self, column: str) -> bool:
        return column in self._columns

    def has_prompt(self, names: Iterable[str]) -> bool:
        return not self._prompt_columns.isdisjoint(map(column_name, names))

    def no_prompt(self, names: Iterable[str]) -> str:
        found = ", ".join(names)[:300] or "none"
        return f"there is no prompt (keys with a value: {found}). {self.prompt_fix}"

    def problems(self, row: Row) -> list[ProblemTuple]:
        """Returns a row's problems.

        No prompt holds its own reference reply. A reply of weight 0 gives no response.
        """
        # The raw files of ARC and CommonsenseQA keep the options inside `question`.
        if isinstance(inner := row.get("question"), dict) and "stem" in inner:
            flat = {**row, "question": inner["stem"], "choices": inner.get("choices")}
            return [entry._replace(row=row) for entry in self.problems(flat)]
        return self._entries(row, self._plan(tuple(row)))

    def _new_plan(self, names: tuple[str, ...]) -> _Plan:
        prompt, named = columns.find(self._prompt_keys, names), self.builder.named_in(names)
        if placed := [place for place in prompt if place.key in self.builder.template_keys]:
            prompt = placed
        others = [name for name in names if column_name(name) not in self._set_aside]
        by_prompt = {
            column: questions.Parts.among([n for n in others if n != column], key)
            for key, column, _ in (*prompt, Place("", "", ()))
        }
        is_plain = bool(prompt) and not by_prompt[prompt[0].column]
        is_plain &= not self._privileged_keys
        is_plain &= not self.builder.has_template_columns
        return _Plan(
            prompt,
            columns.find(self._answer_keys, names),
            # A worked solution says less than any column that names the option.
            sorted(columns.find(_OPTION_KEYS, names), key=lambda place: place.key == "solution"),
            columns.find(columns.OUTPUT, names),
            columns.find(self._response_keys, names),
            columns.find(columns.REASONING, others),
            {key: columns.find([column_name(key)], names) for key in self._privileged_keys},
            named,
            others,
            is_plain and prompt[0].key not in ("instruction", "input", *columns.STEM),
            by_prompt,
        )

    def _entries(self, row: Row, plan: _Plan) -> list[ProblemTuple]:
        key, question, reply = self._question(row, plan)
        answer = self._reference(row, plan, key, question)
        messages = question.messages
        if reply and conversations.is_started(reply, key, self._is_answered(row, plan, answer)):
            messages, reply = [*messages, {"role": "assistant", "content": reply["content"]}], None
        elif reply and answer[0] is None:
            answer = _answer_in(reply)

        fields = self._privileged(row, plan) if plan.privileged else {}
        kwargs = None if plan.is_plain else plan.parts_by_prompt[""].template_kwargs(row)
        shared = ProblemTuple(
            messages,
            answer[0],
            privileged="\n\n".join(fields.values()) or None,
            reference=answer[1],
            row=row,
            template_kwargs=kwargs,
            fields=question.fields or None,
            privileged_fields=fields or None,
        )
        earlier = self._earlier_turns(shared, question.messages) if self._every_turn else []
        if not self._responses:
            return [*(entry for entry, _ in earlier), shared]
        last = conversations.responses_of(row, plan.response, self._response_key, messages, reply)
        thought = plan.reasoning and columns.first_value(row, plan.reasoning)
        # One word, such as Nemotron's "on" and "off", only says how the response was made.
        if (
            len(last) == 1
            and isinstance(thought, str)
            and not (thought.isascii() and thought.isalpha())
        ):
            last = [{"reasoning_content": thought} | last[0]]
        turns = [*earlier, *((shared, response) for response in last)]
        turns = [(entry, response) for entry, response in turns if conversations.says(response)]
        if not turns or (self._response_key and not last):
            raise conversations.no_response(self._response_key, self.section)
        return [
            entry._replace(response=said["content"], response_extras=conversations.extras(said))
            for entry, said in turns
            if conversations.is_trained(said)
        ]

    def _question(self, row: Row, plan: _Plan) -> tuple[str, WholeQuestion, Message | None]:
        """Returns the prompt's key, the whole question, and the reply that ends a conversation."""
        if plan.is_plain and not plan.searches_left:
            # Most rows are plain, and over a million of them this short cut saves seconds.
            key, prompt = plan.prompt[0].key, plan.prompt[0].value(row)
            if text := conversations.plain_question(prompt):
                return key, WholeQuestion([{"role": "user", "content": text}], {}), None
            if isinstance(prompt, list) and prompt:
                messages, reply = _asked(prompt, key)
                return key, WholeQuestion(messages, {}), reply
        key = column = ""
        if filled := [place for place in plan.prompt if not columns.is_empty(place.value(row))]:
            key, column, _ = filled[0]
            prompt, found = filled[0].value(row), plan.parts_by_prompt[column]
        elif self.builder.template_keys and plan.named:
            fields = self.builder.fields(row, plan.named)
            prompt = [{"role": "user", "content": "\n\n".join(filter(None, fields.values()))}]
            found = plan.parts_by_prompt[""]
        elif empty := [place for place in plan.prompt if place.value(row) is not None]:
            raise _asks_nothing(empty[0].key)
        else:
            names = (column_name(name) for name, value in row.items() if value is not None)
            raise BadRow(self.no_prompt(names), "no prompt")
        messages, reply = _asked(prompt, key)
        question = self.builder.whole(row, messages, column, found, plan.named)
        if plan.searches_left:
            plan.searches_left -= 1
            read = {column, *(place.column for named in plan.named.values() for place in named)}
            read |= {*question.option_columns, *(p.column for p in found.tools + found.history)}
            others = {name: row[name] for name in plan.others if name not in read}
            self.builder.point_out(others, question.messages)
        return key, question, reply

    def _answer(self, row: Row, places: list[Place]) -> _Answer:
        for place in places:
            if (reference := place.value(row)) is not None:
                self.answer_column_seen = True
                if place.key == "answers.text" and isinstance(reference, list):
                    reference = reference[:1]  # SQuAD lists what each of several people marked.
                elif isinstance(reference, dict) and "aliases" in reference:
                    reference = reference.get("value", reference)  # TriviaQA.
                if answer := final_answer(reference, worked=place.key in _WORKED):
                    return answer, reference if isinstance(reference, str) else answer
        return None, None

    def _reference(self, row: Row, plan: _Plan, key: str, question: WholeQuestion) -> _Answer:
        """Returns what the columns give. Beside options that is a letter, if it names one."""
        places, options = plan.answer, question.options
        has_options = options or plan.parts_by_prompt[""].option_lists
        if not self._answer_key and options and options.right:
            letters = ", ".join(map(choices.letter, options.right))
            return letters, letters
        if not self._answer_key and has_options:
            places = plan.answer_beside_options
        elif not (self._answer_key or places) and key in ("instruction", "input"):
            places = plan.output
        answer = self._answer(row, places)
        if not options or answer[0] is None:
            return answer
        place = next((p for p in places if not columns.is_empty(p.value(row))), places[0])
        kind = column_name(question.option_columns[0]), place.key
        for value in (place.value(row), answer[0]):
            if (letter := self.answers.letter_of(value, options, kind)) is not None:
                return letter or None, letter if letter and isinstance(letter, str) else None
        return answer

    def _is_answered(self, row: Row, plan: _Plan, answer: _Answer) -> str | None:
        """Returns the answer if a column has it, "" if one has only a response, and else None."""
        if answer[0] is not None:
            return answer[0] if isinstance(answer[0], str) else ""
        own = [place for place in plan.response if place.key not in columns.CONVERSATION]
        return None if columns.first_value(row, own) is None else ""

    def _earlier_turns(
        self, last: ProblemTuple, messages: list[Message]
    ) -> list[tuple[ProblemTuple, Message]]:
        # The last turn's text, where the template has taken parts of it, is not an earlier one's.
        fields = {k: v for k, v in (last.fields or {}).items() if k not in templates.PROBLEM}
        turns = []
        for turn, message in enumerate(messages):
            if conversations.is_reply(message) and conversations.has_question(messages[:turn]):
                answer, reference = _answer_in(message)
                entry = last._replace(messages=messages[:turn], answer=answer, reference=reference)
                turns.append((entry._replace(fields=fields or None), message))
        return turns

    def _privileged(self, row: Row, plan: _Plan) -> dict[str, str]:
        texts = {
            key: cells.whole_text(columns.first_value(row, places))
            for key, places in plan.privileged.items()
        }
        if empty := [key for key, text in texts.items() if not text.strip()]:
            raise BadRow(
                f'"{empty[0]}" has no value. Fill it in, set {self.section}.privileged_key '
                f"to the right column, or set {self.section}.skip_broken_rows=True.",
                "no privileged text",
            )
        return texts


def _answer_in(reply: Message) -> _Answer:
    answer = (
        final_answer(reply["content"], worked=True) if conversations.is_trained(reply) else None
    )
    return answer, answer and reply["content"]


def _asks_nothing(key: str) -> BadRow:
    return BadRow(f'"{key}" has no text from the user. Fill it in, or remove the row.', "no prompt")


def _asked(prompt: Any, key: str) -> tuple[list[Message], Message | None]:
    messages, reply = conversations.without_reply(conversations.messages_of(prompt, key))
    if not conversations.has_question(messages):
        raise _asks_nothing(key)
    return messages, reply
