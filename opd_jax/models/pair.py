"""A student and a teacher, checked against each other before any weights are fetched."""

import dataclasses
import datetime
import logging
from collections.abc import Mapping

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import families, source, stored
from opd_jax.models.architecture import Architecture
from opd_jax.text import chat, masks, matching, vocabulary
from opd_jax.text.byte_alignment import ByteAligner
from opd_jax.text.tokenizer import load_tokenizer

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Member:
    source: source.ModelSource
    architecture: Architecture
    chat: chat.ChatFormat
    stop_ids: list[int]

    def tokens(self) -> vocabulary.Vocabulary:
        """Returns what each id means, without the ids for which the model has no embedding."""
        return vocabulary.token_bytes(self.chat.tokenizer)[: self.architecture.vocabulary]


@dataclasses.dataclass(frozen=True)
class Pair:
    student: Member
    # Where a run has no teacher, the student stands in.
    teacher: Member
    # These are described in `matching.Match`.
    stop_ids: list[int]
    tables: masks.TokenTables
    aligner: ByteAligner | None = None
    # As `reference.model` names it. Of its chat format only the role counts.
    named_reference: Member | None = None

    @property
    def reference(self) -> Member:
        return self.named_reference or self.student

    @property
    def members(self) -> list[Member]:
        return [*filter(None, (self.student, self.teacher, self.named_reference))]


def open_pair(
    settings: schema.Settings,
    revisions: Mapping[str, str],
    date: datetime.date,
    settled_student: Member | None = None,
) -> Pair:
    """`revisions` pins hub models, by role, to what a resumed run started with.

    `settled_student` is an earlier task's: a student has one template for all its tasks.
    """
    student, teacher = open_members(settings, revisions, date, settled_student)
    members = student, teacher
    for member in members:
        check_tokenizer(member)
    tokens = [member.tokens() for member in members]
    # One tokenizer stays one vocabulary, also where only one model has its last embeddings.
    is_shared = len(tokens[0]) != len(tokens[1]) and (
        student.chat.tokenizer.get_vocab() == teacher.chat.tokenizer.get_vocab()
    )
    ours, theirs = (
        matching.Side(
            member.chat.tokenizer, min(tokens, key=len) if is_shared else own, member.stop_ids
        )
        for member, own in zip(members, tokens, strict=True)
    )
    _compare_thinking(student.chat, teacher.chat)
    match = matching.match(ours, theirs, settings.vocabulary.match, settings.mask)
    reference = None
    if name := settings.reference.model:
        reference = open_member("reference", schema.Model(name), revisions.get("reference"), date)
        _check_reference(reference, ours.tokens)
    return Pair(student, teacher, *match, reference)


def _check_reference(reference: Member, students: vocabulary.Vocabulary) -> None:
    if reference.tokens()[: len(students)] != students:
        raise UserError(
            f"reference.model is {reference.source.name}, whose vocabulary is not the student's. "
            "It reads the student's token ids, so choose a model with the same tokenizer."
        )


def open_members(
    settings: schema.Settings,
    revisions: Mapping[str, str],
    date: datetime.date,
    settled_student: Member | None = None,
) -> tuple[Member, Member]:
    """Opens the two with their templates settled, and leaves their vocabularies uncompared."""
    student = settled_student or open_member(
        "student", settings.student, revisions.get("student"), date
    )
    if settings.teacher.model:
        revision = student.source.commit if settings.teacher.weights != "own" else None
        teacher = open_member("teacher", settings.teacher, revisions.get("teacher", revision), date)
    else:
        teacher = dataclasses.replace(
            student, chat=dataclasses.replace(student.chat, role="teacher")
        )
    for member, other in ((student, teacher), (teacher, student)):
        if member is not settled_student:
            _settle_template(member.chat, other.chat)
    _check_models(settings, student, teacher)
    return student, teacher


def open_member(
    role: str, settings: schema.Model, revision: str | None, date: datetime.date
) -> Member:
    files = source.open_model(settings.model, revision)
    config = files.read_json(source.CONFIG)
    model = families.architecture(config, settings.model)
    tokenizer = load_tokenizer(files.folder, settings.model)
    stop_ids = chat.stop_ids(
        tokenizer, files.read_json(source.GENERATION), families.flattened(config)
    )
    if wrong := [stop for stop in stop_ids if type(stop) is not int]:
        raise UserError(
            f"The eos_token_id of {settings.model} holds {wrong[0]!r}, which is no token id. "
            "Write a whole number there, without quotes, in its generation_config.json."
        )
    own = chat.ChatFormat(role, tokenizer, settings, date, model.context)
    return Member(files, model, own, stop_ids)


def check_tokenizer(member: Member) -> None:
    """Refuses a tokenizer that does not suit the model or the settings."""
    member.chat.check_template()
    size = member.architecture.vocabulary
    extra = [n for n in member.chat.tokenizer.get_vocab().values() if n >= size]
    if extra and not _are_unused(member, extra):
        raise UserError(
            f"The tokenizer of {member.source.name} has {max(extra) + 1} ids, but the model has "
            f"embeddings for {size}. Save the model with its own tokenizer, or resize its "
            "embeddings."
        )


def _are_unused(member: Member, ids: list[int]) -> bool:
    """Says whether no text leads to these ids, as none does to Gemma's for images."""
    added = member.chat.tokenizer.added_tokens_decoder
    (plain,) = member.chat.encode([[{"role": "user", "content": "A question"}]])
    are_special = all(n in added and added[n].special for n in ids)
    return are_special and max(plain + member.stop_ids) < member.architecture.vocabulary


def _check_models(settings: schema.Settings, student: Member, teacher: Member) -> None:
    if settings.router != schema.Router() and not student.architecture.expert_layers:
        raise UserError(
            f"router.balance and router.frozen are for a student with experts, and "
            f"{student.source.name} has none. Leave them at their defaults."
        )
    if settings.lora.rank:
        list(stored.adapter_factors(student.source))  # What could not be exported is refused now.
    recurrent = {m.source.name for m in (student, teacher) if m.architecture.is_recurrent}
    if recurrent and settings.rollout.draft_tokens:
        _log.warning(
            "rollout.draft_tokens is off wherever %s samples: a guess that is rejected would have "
            "moved its recurrent state.",
            " or ".join(sorted(recurrent)),
        )


def _settle_template(own: chat.ChatFormat, other: chat.ChatFormat) -> None:
    if own.tokenizer.chat_template is not None:
        return
    template, known = other.tokenizer.chat_template, own.tokenizer.get_vocab()
    # Markers that it has no token for would reach this model as stray text.
    markers = [token for token in other.tokenizer.get_added_vocab() if token in str(template)]
    if template and all(marker in known for marker in markers):
        _log.info("The %s has no chat template, so it uses the %s's.", own.role, other.role)
        own.tokenizer.chat_template = template
    else:
        _log.info("The %s has no chat template, so its prompts are plain text.", own.role)


def _compare_thinking(student: chat.ChatFormat, teacher: chat.ChatFormat) -> None:
    if student.opens_think != teacher.opens_think:
        opener, other = (student, teacher) if student.opens_think else (teacher, student)
        _log.warning(
            "The %s's template ends in <think> and the %s's does not, so only the %s takes a "
            "response's start for reasoning. Set %s.strip_think=True to start both at one place.",
            opener.role,
            other.role,
            opener.role,
            opener.role,
        )
