"""The responses that the page shows, as data for its script to colour."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from opd_jax import storage
from opd_jax.reporting import wording
from opd_jax.reporting.rollouts import Response

_FIELD_CHARACTERS = 2000
_FACTS = ("writer", "episode", "turn", "reward", "advantage")
_TEXTS = ("prompt", "draft", "answer", "extracted", "action", "observation")


@dataclasses.dataclass(frozen=True)
class Shown:
    step: int
    reason: str
    facts: list[str]
    texts: dict[str, str]
    pieces: list[Any]
    left_out: int


def choose(responses: Sequence[Response]) -> dict[Response, str]:
    """Of one step's responses, with the reason for each."""
    if any(response.compared_T.any() for response in responses):
        ranked = sorted(responses, key=lambda response: response.mean_gap)
        extremes = {
            ranked[0]: "Best liked by the teacher",
            ranked[-1]: "Least liked by the teacher",
        }
    else:
        ranked = sorted(responses, key=lambda response: len(response.ids))
        extremes = {ranked[0]: "Shortest", ranked[-1]: "Longest"}
    typical = ranked[len(ranked) // 2]
    if len(ranked) == 1:
        return {typical: "The only one read"}
    return {typical: "Typical"} | extremes


def show(response: Response, reason: str, most_bytes: int) -> Shown:
    """A response over its share of the page loses its middle."""
    length = kept = len(response.ids)
    shown = pieces(response, range(length))
    while kept > 2 and (size := len(as_script_data(shown).encode())) > most_bytes:
        kept = max(int(0.97 * kept * most_bytes / size), 2)
        head, tail = range(kept - kept // 2), range(length - kept // 2, length)
        shown = [*pieces(response, head), length - kept, *pieces(response, tail)]
    about = response.about
    facts = [wording.counted(length, "token")]
    if response.compared_T.any():
        facts.append(f"mean gap {wording.formatted(response.mean_gap, '+z.2f')}")
    if "correct" in about:
        facts.append("right" if about["correct"] else "wrong")
    if "success" in about:
        facts.append("won" if about["success"] else "not won")
    if about.get("status", "graded") != "graded":
        facts.append(str(about["status"])[:40].replace("_", " "))
    for key in _FACTS:
        if (value := about.get(key)) not in (None, "student"):
            facts.append(f"{key} {value[:40] if isinstance(value, str) else wording.number(value)}")
    texts = {
        key: wording.shortened(str(about[key]), _FIELD_CHARACTERS)
        for key in _TEXTS
        if about.get(key, "") != ""
    }
    return Shown(response.step, reason, facts, texts, shown, length - kept)


def pieces(response: Response, positions: range) -> list[Any]:
    """For each token: its text, log p, log q, and a 0 if it is masked.

    A number among them counts tokens that are passed over, and a span's later tokens are text.
    """
    student, teacher = (
        storage.strict(logprobs_T[positions.start : positions.stop].round(3).tolist())
        for logprobs_T in (response.student_T, response.teacher_T)
    )
    result: list[Any] = []
    for position, log_p, log_q in zip(positions, student, teacher, strict=True):
        text = wording.visible(response.tokens[position])
        mask = [] if response.trained_T[position] else [0]
        result.append(text if response.joined_T[position] else [text, log_p, log_q, *mask])
    return result


def as_script_data(value: Any) -> str:
    """JSON that cannot end the element that it stands in."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
