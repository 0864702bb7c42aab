"""A student and a teacher, checked against each other before any weights are fetched."""

import dataclasses
import datetime
import logging
from collections.abc import Mapping

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import architecture, source
from opd_jax.text import chat, masks, vocabulary

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Member:
    source: source.ModelSource
    architecture: architecture.Architecture
    chat: chat.ChatFormat
    stop_ids: list[int]


@dataclasses.dataclass(frozen=True)
class Pair:
    student: Member
    teacher: Member
    # A response ends at either model's stop tokens, since the student learns the teacher's.
    stop_ids: list[int]
    tables: masks.TokenTables


def open_pair(settings: schema.Settings, revisions: Mapping[str, str], date: datetime.date) -> Pair:
    """`revisions` pins hub models, by role, to what a resumed run started with."""
    student = open_member("student", settings.student, revisions.get("student"), date)
    teacher = open_member("teacher", settings.teacher, revisions.get("teacher"), date)
    tokens = vocabulary.token_bytes(student.chat.tokenizer)
    vocabulary.require_same(tokens, vocabulary.token_bytes(teacher.chat.tokenizer))

    for member, other in ((student, teacher), (teacher, student)):
        _settle_template(member.chat, other.chat)
        member.chat.check_template_kwargs()
        if len(tokens) > member.architecture.vocabulary:
            raise UserError(
                f"The tokenizer of {member.source.name} has {len(tokens)} ids, but the model has "
                f"embeddings for {member.architecture.vocabulary}. Save the model with its own "
                "tokenizer, or resize its embeddings."
            )
    if set(student.stop_ids) != set(teacher.stop_ids):
        _log.warning(
            "The student stops with %s and the teacher with %s. A response ends at any of these, "
            "and the export stops at all of them. %s",
            *(
                ", ".join(vocabulary.show(tokens, i) for i in m.stop_ids)
                for m in (student, teacher)
            ),
            "The loss moves the student to the teacher's stop token."
            if settings.mask.stop == "keep"
            else "With mask.stop=mask, the position where the student stops gets no loss.",
        )
    stop_ids = list(dict.fromkeys(student.stop_ids + teacher.stop_ids))
    return Pair(student, teacher, stop_ids, masks.build_tables(tokens, stop_ids, settings.mask))


def open_member(
    role: str, settings: schema.Model, revision: str | None, date: datetime.date
) -> Member:
    files = source.open_model(settings.model, revision)
    config = files.read_json("config.json")
    model = architecture.from_config(config, settings.model)
    tokenizer = chat.load_tokenizer(files.folder, settings.model)
    stop_ids = chat.stop_ids(tokenizer, files.read_json("generation_config.json"), config)
    return Member(files, model, chat.ChatFormat(role, tokenizer, settings, date), stop_ids)


def _settle_template(own: chat.ChatFormat, other: chat.ChatFormat) -> None:
    if own.tokenizer.chat_template:
        return
    if other.tokenizer.chat_template:
        _log.info("The %s has no chat template, so it uses the %s's.", own.role, other.role)
        own.tokenizer.chat_template = other.tokenizer.chat_template
    else:
        _log.info("The %s has no chat template, so its prompts are plain text.", own.role)
