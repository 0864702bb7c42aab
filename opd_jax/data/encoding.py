"""Encodes a problem's prompt and response, as one model reads and writes them."""

from collections.abc import Sequence

from opd_jax.data.problem import Problem
from opd_jax.errors import UserError
from opd_jax.text import turns
from opd_jax.text.chat import ChatFormat


def prompts(chat: ChatFormat, problems: Sequence[Problem]) -> list[list[int]]:
    """Returns each prompt's ids, with the row's tools and, for a teacher, `teacher.template`."""
    return chat.prompt_ids([_prompt(chat, problem) for problem in problems])


def is_rendered(chat: ChatFormat, problem: Problem) -> bool:
    """Tells whether the prompt has been through this model's chat template already."""
    return len(problem.messages) == 1 and (
        problem.asked in chat.rendered or problem.text in chat.rendered
    )


def require_readable(problems: Sequence[Problem], student: ChatFormat, teacher: ChatFormat) -> None:
    """Refuses a prompt that is in one model's chat template, and so not in the other's."""
    for problem in problems:
        if is_rendered(student, problem) != is_rendered(teacher, problem):
            raise rendered_error(problem, "the student and the teacher have different templates")


def rendered_error(problem: Problem, obstacle: str, other_fix: str = "") -> UserError:
    return UserError(
        f"The prompt {problem.asked[:60]!r} has a chat template applied already, and {obstacle}. "
        f"Give the prompts as plain text or as messages{other_fix and f', or {other_fix}'}."
    )


def response(chat: ChatFormat, problem: Problem) -> str:
    """Returns the data's response as the text that follows the prompt, for `encode_turns`."""
    if problem.response is None:
        return ""
    text = chat.without_end(problem.response)
    reply = {"role": "assistant", "content": text, **(problem.response_extras or {})}
    if problem.started_reply:
        return chat.control.quoted(text, is_reply=True)
    if is_rendered(chat, problem):
        return turns.after(_prompt(chat, problem), chat.control.quoted(text, is_reply=True))
    return chat.reply(problem.messages, reply, problem.template_kwargs)


def starts_thinking(chat: ChatFormat, problem: Problem) -> bool:
    """Tells whether a response to the problem starts inside its reasoning."""
    if not (problem.template_kwargs or problem.started_reply or is_rendered(chat, problem)):
        return chat.opens_think
    return turns.is_thinking(chat.control.pattern.split(_prompt(chat, problem))[-1])


def response_text(chat: ChatFormat, problem: Problem, ids: Sequence[int], truncated: bool) -> str:
    """Undoes `response`: a `<think>` that the prompt opened is written again."""
    opened = not problem.started_reply and starts_thinking(chat, problem)
    return chat.response_text(ids, truncated, opened)


def _prompt(chat: ChatFormat, problem: Problem) -> str:
    wrapped = problem.for_teacher(chat.wrapping)
    if not is_rendered(chat, problem):
        return chat.prompt(wrapped.messages, problem.template_kwargs)
    text, is_own = problem.asked, problem.text in chat.rendered
    obstacles = {
        "data.template": is_own and text != problem.text,
        "teacher.template": wrapped.asked != text,
        f"{chat.role}.system_prompt": chat.settings.system_prompt not in text,
    }
    for key in filter(obstacles.get, obstacles):
        raise rendered_error(problem, f"{key} would change it", f"leave {key} empty")
    if not is_own:
        # It is `data.template` that spells the turns, and what the row put into it stays text.
        for value in (problem.text, *(problem.fields or {}).values()):
            text = text.replace(value, chat.control.quoted(value))
    return chat.rendered.with_one_bos(text)
