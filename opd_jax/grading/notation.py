"""Takes the packaging off an answer, and settles the pairs that need no algebra."""

import re
import unicodedata

# No final answer is this long, and the patterns below run outside the time limit.
MAX_ANSWER_CHARACTERS = 2000

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot)h?|log|ln|exp|sqrt|pi"
TEXT_COMMAND = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|emph) ?"
    r"\{((?:[^{}]|\{[^{}]*+\})*+)\}"
)

_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|\\!|\\displaystyle")
_SPACING = re.compile(r"(?<!\\)\\(?:[,;: ]|q?quad)|~")
_LEAD_IN = re.compile(r"^(?:the (?:final )?answer is:? ?)?(?:(?:\\approx|≈) ?)?", re.IGNORECASE)
_FULL_STOP = re.compile(r"(?<!\\right)(?<!\.)\.$")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)(?:\\,|(?<!\b0)\{,\}|,\\! ?)(?=\d{3}(?!\d))")
# A plain space groups digits only in a whole numeral: not in `\log_2 128`.
_GROUPED = re.compile(r"(?<![\w.^])[1-9]\d{0,2}(?:(?:\\[ ;:]|[ ~\xa0\u2009\u202f])\d{3})+(?!\d)")
_PERCENT_SIGN = re.compile(r"(?: |\\[, ])?\\?%")
_DECIMAL_COMMA = re.compile(r"(?<=\d)\{,\}(?=\d)")
# Full-width signs and digits, and the typographer's minus.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}
_INTEGER = re.compile(r"([+-]?)([0-9]+|[1-9][0-9]{0,2}(?:,[0-9]{3})+)(?:\.0*)?")
_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: n for n, word in enumerate(_SMALL.split())}
_NUMBER_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
# Without the flag `a`, a dotless or dotted Turkish i would match too, and be in no table.
NUMBER_IN_WORDS = re.compile(
    rf"\b(?a:(?:{'|'.join(_TENS.split())})(?:[ -](?:{'|'.join(_SMALL.split()[1:10])}))?"
    rf"|{'|'.join(_SMALL.split())})\b",
    re.IGNORECASE,
)


def bare(answer: str) -> str:
    """Removes math delimiters, currency signs, spacing commands and a closing full stop."""
    answer = _SPACED_THOUSANDS.sub("", answer.translate(_TO_ASCII))
    answer = _PERCENT_SIGN.sub(r"\\%", _DECIMAL_COMMA.sub(".", answer))
    answer = _GROUPED.sub(_digits, answer)
    answer = " ".join(_SPACING.sub(" ", _DELIMITER.sub("", answer)).split())
    return _FULL_STOP.sub("", _LEAD_IN.sub("", answer)).strip("* ")


def unwrapped(text: str) -> str:
    """Takes off the commands that only choose a font, such as `\\text{}`."""
    return TEXT_COMMAND.sub(r"\1", TEXT_COMMAND.sub(r"\1", text))


def spelled(answer: str) -> str:
    """Returns a bare answer as it reads on the page."""
    return _FULL_STOP.sub("", " ".join(unwrapped(answer).split()))


def folded(answer: str) -> str:
    """Returns its words without case, accents' encodings, punctuation or a leading article."""
    text = unicodedata.normalize("NFKC", spelled(answer)).casefold()
    words = re.findall(
        r"(?:(?<!\w)-(?=\d))?\d+(?:[./]\d+)*|[^\s\d.,;:!?'\u2019\"`*()\u3002-]+", text
    )
    return " ".join(words[1:] if words[1:] and words[0] in ("the", "a", "an") else words)


def number_in_words(text: str) -> int | None:
    """Reads a whole number below 100 that is spelt in English."""
    if not NUMBER_IN_WORDS.fullmatch(text):
        return None
    return sum(_NUMBER_WORDS[word] for word in re.split("[ -]", text.casefold()))


def has_variable(answer: str) -> bool:
    return re.search(r"(?<![\\a-zA-Z])(?!(?<=[\d.])[eE][-+]?\d)[a-zA-Z]", answer) is not None


def count_parts(answer: str) -> int:
    return sum(2 if re.search(r"\\pm|±", part) else 1 for part in parts(answer))


def parts(answer: str) -> list[str]:
    """Returns the values that a bare answer lists. A tuple or an interval is one."""
    text = spelled(answer).replace(r"\left", "").replace(r"\right", "")
    text = re.sub(r"^\\?\{([^{}]*(?:\{[^{}]*\}[^{}]*)*?)\\?\}$", r"\1", text)
    text = re.sub(r"(?<![\d,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])", _digits, text)
    return split(text, r",? (?:and|or) |[,;]")


def _digits(number: re.Match[str]) -> str:
    return re.sub(r"\D", "", number[0])


def split(answer: str, separator: str) -> list[str]:
    """Splits at a pattern, but not inside brackets."""
    depth, start, found = 0, 0, []
    for token in re.finditer(rf"({separator})|([(\[{{]|\\langle)|[}}\])]|\\rangle", answer):
        if not token[1]:
            depth += 1 if token[2] else -1
        elif depth == 0:
            found.append(answer[start : token.start()].strip())
            start = token.end()
    return [*found, answer[start:].strip()]


def plainly_equal(answer: str, reference: str) -> bool | None:
    """Decides two bare answers that are the same text or both integers; otherwise None."""
    if not answer or not reference:
        return False
    if answer == reference:
        return True
    first, second = _integer(answer), _integer(reference)
    return None if first is None or second is None else first == second


def _integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text) if len(text) <= MAX_ANSWER_CHARACTERS else None
    return int(match[1] + match[2].replace(",", "")) if match else None
