"""Reads the manual's Markdown: its code blocks, code spans and commands."""

import dataclasses
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
_SHELLS = ("", "sh", "bash", "shell", "console")
# Outside a fence, only what starts like this is taken for a command.
_COMMAND = re.compile(r"(opd|make|python -m|pytest|pip install|launch/\w+\.sh) ")
_ASSIGNMENT = re.compile(r"\w+=")


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    text: str


@dataclasses.dataclass(frozen=True)
class Command:
    text: str

    @property
    def words(self):
        """Without comments and the variables in front. `python -m opd_jax.main` becomes `opd`."""
        words = shlex.split(re.sub(r"\$\(.*?\)", "OUTPUT", self.text), comments=True)
        while words and _ASSIGNMENT.match(words[0]):
            words.pop(0)
        return ["opd", *words[3:]] if words[:3] == ["python", "-m", "opd_jax.main"] else words

    @property
    def program(self):
        return next(iter(self.words), "")


def name(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def contents(page):
    """The page's commands and its blocks in other languages, in the order of reading."""
    text, start, found = page.read_text(encoding="utf-8"), 0, []
    for fence in _FENCE.finditer(text):
        found += _in_prose(text[start : fence.start()])
        found += _in_shell(fence[2]) if fence[1] in _SHELLS else [Block(*fence.groups())]
        start = fence.end()
    return found + _in_prose(text[start:])


def commands(page):
    return [item for item in contents(page) if isinstance(item, Command)]


def _in_shell(text):
    lines = re.split(r"\n|&&", text.replace("\\\n", " "))
    return [Command(" ".join(line.split())) for line in lines if line.strip()]


def _in_prose(text):
    shown = spans(text) + re.findall(r"(?m)^    (\S.*)", text)
    return [Command(line) for line in shown if _COMMAND.match(line)]
