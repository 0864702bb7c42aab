"""These checks need no weights."""

import re
from collections.abc import Iterator

from opd_jax.data.examples import Limits
from opd_jax.data.prompt_set import PromptSet
from opd_jax.diagnostics import remedies
from opd_jax.doctoring import thresholds
from opd_jax.doctoring.case import Case, token_text
from opd_jax.doctoring.findings import Finding, listing, masking
from opd_jax.models.pair import Member

_THINK_MARKERS = ("<think>", "</think>")
_CLOSED_THINK = re.compile(r"</think>\s*\Z")
_QUESTION = [{"role": "user", "content": "QUESTION"}]


def check(case: Case) -> list[Finding]:
    checks = [_contexts, _skipped_prompts, _caveats]
    if case.objective.needs_teacher:
        checks += [_vocabularies, _added_tokens, _stop_tokens, _thinking, _templates]
        checks += [_sees_no_more, _privileged_text]
    return [finding for one in checks for finding in one(case)]


def stop_texts(case: Case) -> tuple[list[str], list[str]]:
    """Returns the student's and the teacher's."""
    ours, theirs = (
        [token_text(tokens, stop) for stop in member.stop_ids]
        for member, tokens in ((case.student, case.tokens), (case.teacher, case.teacher_tokens))
    )
    return ours, theirs


def can_stop_thinking(member: Member) -> bool:
    """Says whether its template has a switch for thinking that the config leaves on."""
    has_switch = "enable_thinking" in str(member.chat.tokenizer.chat_template)
    return has_switch and member.chat.settings.template_kwargs.get("enable_thinking") is not False


def _vocabularies(case: Case) -> Iterator[Finding]:
    pair = case.task.pair
    if not pair.tables.translation:
        return
    ours, theirs = ({*tokens} - {None} for tokens in (case.tokens, case.teacher_tokens))
    evidence = {"student": len(ours), "teacher": len(theirs), "shared": len(ours & theirs)}
    method = (
        "Responses are aligned by bytes, and distributions are compared only where both models "
        "start a token."
        if pair.aligner
        else "They differ in added tokens only, and are matched by text."
    )
    message = (
        f"The student has {len(ours):,} tokens and the teacher {len(theirs):,}, of which they "
        f"share {evidence['shared']:,}. {method}"
    )
    yield Finding("vocabulary", "info", message, {}, evidence)


def _added_tokens(case: Case) -> Iterator[Finding]:
    if not case.task.pair.tables.translation:
        return
    only = {}
    tokens = case.tokens, case.teacher_tokens
    for member, own, others in ((case.student, *tokens), (case.teacher, *tokens[::-1])):
        known, added = set(others), member.chat.tokenizer.get_added_vocab()
        only[member.chat.role] = sorted(text for text, n in added.items() if own[n] not in known)
    if not any(only.values()):
        return
    message = (
        "Added tokens that one model lacks are left out of the comparison: the student's "
        f"{listing(only['student'])}; the teacher's {listing(only['teacher'])}."
    )
    yield Finding("added_tokens", "info", message, {}, {k: v[:50] for k, v in only.items()})

    asked = "".join(m["content"] for example in case.examples for m in example.problem.messages)
    asked += case.settings.student.system_prompt
    # Aligned by bytes, the teacher reads a marker as its own token.
    split = only["student"] + only["teacher"] * (not case.task.pair.aligner)
    markers = [
        text
        for text in split
        if (text in _THINK_MARKERS or (text.strip() and text in asked))
        and text not in case.settings.mask.strings
    ]
    if markers:
        message = (
            f"One model writes {listing(markers)} as single tokens and the other in pieces. Where "
            "a response has them, the loss takes the spelling for disagreement. Mask them."
        )
        fix = masking(case.settings.mask, markers)
        yield Finding("split_marker", "warning", message, fix, {"markers": markers})


def _stop_tokens(case: Case) -> Iterator[Finding]:
    ours, theirs = stop_texts(case)
    if set(ours) == set(theirs):
        return
    lead = f"The student stops with {listing(ours)} and the teacher with {listing(theirs)}."
    evidence = {"student": ours, "teacher": theirs}
    if case.settings.mask.stop == "mask":
        outcome = "With mask.stop=mask, the position where a response stops gets no loss."
    elif case.task.pair.tables.merged_stops_E is not None:
        outcome = "They are merged into one event, so the student learns when to stop."
    elif set(ours) & set(theirs):
        outcome = "That does no harm if both end their responses with one that they share."
    else:
        outcome = (
            "The loss counts the student's own stop token as a mistake, even where the teacher "
            "would stop too. Merged, they are one event, and the student learns only when to stop."
        )
        yield Finding(
            "stop_tokens", "warning", f"{lead} {outcome}", {"mask.stop": "merge"}, evidence
        )
        return
    yield Finding("stop_tokens", "info", f"{lead} {outcome}", {}, evidence)


def _prompts(case: Case) -> dict[str, str]:
    """Shows how each model's template renders one question."""
    chats = case.student.chat, case.teacher.chat
    return {chat.role: chat.decode(chat.encode([_QUESTION])[0]) for chat in chats}


def _thinking(case: Case) -> Iterator[Finding]:
    prompts = _prompts(case)
    for member, other in ((case.student, case.teacher), (case.teacher, case.student)):
        role, other_role = member.chat.role, other.chat.role
        if _CLOSED_THINK.search(prompts[other_role]) and can_stop_thinking(member):
            fix = {f"{role}.template_kwargs.enable_thinking": False}
            message = (
                f"The {other_role}'s prompt turns thinking off and the {role}'s leaves it on, so "
                "one expects an answer where the other expects reasoning. Turn it off for both."
            )
        elif member.chat.opens_think and not other.chat.opens_think:
            fix = {f"{role}.strip_think": True}
            message = (
                f"The {role}'s prompt ends in <think> and the {other_role}'s does not, so only "
                f"the {role} takes a response's start for reasoning. Start both at one place."
            )
        else:
            continue
        yield Finding("thinking_template", "warning", message, fix, prompts)


def _templates(case: Case) -> Iterator[Finding]:
    prompts = _prompts(case)
    for member in (case.student, case.teacher)[: 2 - case.shares_weights]:
        files, role = member.source, member.chat.role
        if not member.chat.tokenizer.chat_template:
            message = (
                f"The {role} has no chat template, so its prompts are plain text, which it may "
                "continue instead of answering. data.template can mark where the answer starts."
            )
        elif not (
            any(files.folder.glob("*.jinja"))
            or files.read_json("tokenizer_config.json").get("chat_template")
        ):
            message = (
                f"The {role} has no chat template and borrows the other model's, which it may "
                "never have seen in training."
            )
        else:
            continue
        yield Finding("no_template", "info", message, {}, prompts)
    if prompts["student"] != prompts["teacher"] and not case.shares_weights:
        message = (
            "The two prompts differ in their template or system text. Each model reads its own, "
            "so the student also learns what the teacher's alone asks for."
        )
        yield Finding("template", "info", message, {}, prompts)


def _contexts(case: Case) -> Iterator[Finding]:
    cap = case.settings.rollout.max_new_tokens
    pairs = zip(case.members, case.task.longest_prompts, strict=False)
    member, longest = min(pairs, key=lambda pair: pair[0].architecture.context - pair[1])
    context, role = member.architecture.context, member.chat.role
    if longest + cap <= context:
        return
    # A prompt that holds a response shrinks with the cap.
    drafts = case.task.method.responses_in_teacher_prompt if role == "teacher" else 0
    room = (context - longest + drafts * cap) // (1 + drafts)
    fix = {"rollout.max_new_tokens": room}
    if room < 1:
        fix = {"rollout.max_new_tokens": min(cap, context // 3)}
        fix["data.max_prompt_tokens"] = context - (1 + drafts) * fix["rollout.max_new_tokens"]
    message = (
        f"A prompt of up to {longest:,} tokens and a response of up to {cap:,} exceed the "
        f"{role}'s context of {context:,}. It is unreliable past that."
    )
    evidence = {"model": role, "context": context, "prompt": longest, "max_new_tokens": cap}
    yield Finding("context", "warning", message, fix, evidence)


def _skipped_prompts(case: Case) -> Iterator[Finding]:
    prompts, limit = case.task.data, case.settings.data.max_prompt_tokens
    # Of a large source, only some prompts have been tokenised yet.
    if not isinstance(prompts, PromptSet) or prompts.is_lazy:
        return
    total = prompts.skipped + prompts.left_out + len(prompts.training) + len(prompts.heldout)
    if prompts.skipped > thresholds.SKIPPED_SHARE * total:
        limits = Limits.of(limit, case.student.chat, case.teacher.chat)
        message = (
            f"{prompts.skipped:,} of {total:,} prompts are longer than {limits.name}, and "
            "training skips them."
        )
        room = min(2 * limit, case.student.chat.context, case.teacher.chat.context)
        fix = {"data.max_prompt_tokens": room} if room > limit else {}
        evidence = {"skipped": prompts.skipped}
        yield Finding("skipped_prompts", "warning", message, fix, evidence | {"prompts": total})


def _caveats(case: Case) -> Iterator[Finding]:
    for caveat in case.task.caveats():
        if "nothing to learn" not in caveat:  # `_sees_no_more` says that.
            yield Finding("settings", "warning", caveat)


def _sees_no_more(case: Case) -> Iterator[Finding]:
    settings = case.settings
    # Beside a reward, a copy of the student is a KL penalty.
    if not case.shares_weights or case.has_rewards or case.task.method.informs_teacher:
        return
    is_same = all(example.student_ids == example.teacher_ids for example in case.examples)
    if not case.examples:
        is_same = len({*_prompts(case).values()}) == 1 and not settings.teacher.template
    if is_same and settings.student_temperature == settings.teacher_temperature:
        message = (
            "The teacher has the student's weights and reads the same prompts, so there is "
            "nothing to learn. Name another teacher.model, or tell the teacher more through "
            "teacher.system_prompt or teacher.template."
        )
        yield Finding("nothing_to_teach", "error", message, {}, {"model": settings.student.model})


def _privileged_text(case: Case) -> Iterator[Finding]:
    texts = [e.problem.privileged for e in case.examples if e.problem.privileged is not None]
    if not texts:
        return
    distinct, problems = list(dict.fromkeys(texts)), len(case.examples)
    evidence = {"problems": problems, "with_text": len(texts), "distinct": len(distinct)}
    message = (
        f"{len(texts)} of {problems} problems have privileged text, {len(distinct)} distinct. "
    )
    differs = len(distinct) > max(thresholds.MOST * len(texts), 1)
    remedy = remedies.privileged_text(case.settings) if differs else None
    if remedy:
        message += remedy.cause
    else:
        message += (
            "It guides the teacher's responses."
            if differs
            else "Shared text of this kind can transfer."
        )
    yield Finding(
        "privileged_text",
        "warning" if remedy else "info",
        message,
        remedy.fix if remedy else {},
        evidence | {"examples": [text[:200] for text in distinct[:3]]},
    )
