"""Removes the instructions that data sets put around their problems."""

from collections.abc import Sequence

from opd_jax.config.schema import Data
from opd_jax.data.problem import Message

KNOWN: tuple[str, ...] = (
    # DAPO-Math-17K, before and after the problem.
    "Solve the following math problem step by step. The last line of your response should be of "
    "the form Answer: $Answer (without quotes) where $Answer is the answer to the problem.",
    'Remember to put your answer on its own line after "Answer:".',
    # Qwen's and DeepSeek's, which copies of AIME carry.
    "Please reason step by step, and put your final answer within \\boxed{}.",
    # verl's copies of GSM8K and MATH.
    'Let\'s think step by step and output the final answer after "####".',
    "Let's think step by step and output the final answer within \\boxed{}.",
)
# A copy that was made without `str.format` keeps the doubled braces of its script.
KNOWN += tuple(text.replace("{}", "{{}}") for text in KNOWN if "{}" in text)


def chosen(settings: Data) -> tuple[str, ...]:
    """Returns the instructions that the settings remove."""
    own = tuple(filter(None, map(str.strip, settings.strip_texts)))
    return own + (KNOWN if settings.strip_instruction else ())


def strip(text: str, instructions: tuple[str, ...] = KNOWN) -> str:
    """Removes instructions from both ends. A text that has none stays exactly as it is."""
    while (bare := text.strip()).startswith(instructions) or bare.endswith(instructions):
        for instruction in instructions:
            bare = bare.removeprefix(instruction).removesuffix(instruction)
        text = bare.strip()
    return text


def strip_messages(messages: Sequence[Message], instructions: tuple[str, ...]) -> list[Message]:
    """Strips what the user and the system say. A system message that is left empty goes."""
    stripped = []
    for message in messages:
        if message["role"] in ("user", "system"):
            content = strip(message["content"], instructions)
            if content != message["content"]:
                if not content and message["role"] == "system":
                    continue
                message = message | {"content": content}
        stripped.append(message)
    return stripped
