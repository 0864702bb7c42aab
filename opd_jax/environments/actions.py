"""Finds the action in a model's response."""

_TAIL_CHARACTERS = 30


def tagged_action(response: str) -> str | None:
    """Returns the first `<action>` after the reasoning, or else the first anywhere."""
    for text in (response.partition("</think>")[2], response):
        before, closed, _ = text.partition("</action>")
        _, opened, action = before.rpartition("<action>")
        if opened and closed:
            return action.strip() or None
    return None


def tail(response: str) -> str:
    """Returns a malformed response's last characters, which are played as in the paper's code."""
    return response.strip()[-_TAIL_CHARACTERS:].strip()
