"""This parses a compiled program's text into its computations, instructions and arrays."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(
    r"^\s+(?:ROOT )?%(?P<name>\S+) = (?P<result>\(.*?\)|\S+) (?P<operation>[a-z\-]+)"
    r"\((?P<operands>.*?)\)(?:, |$)"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_NAME = re.compile(r"%([^\s,})]+)")
_CALLED = re.compile(
    r"\b(?:calls|body|condition|to_apply|\w+_computations?)=\{?((?:%[^\s,}]+(?:, )?)+)"
)


class Array(NamedTuple):
    """As one device holds it."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * max(1, int(re.sub(r"\D", "", self.dtype) or 8) // 8)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    name: str
    operation: str
    results: tuple[Array, ...]
    operands: tuple[str, ...]
    line: str


# By name.
Computation = dict[str, Instruction]


class Program:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, Computation] = {}
        current: Computation = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                current = self._computations.setdefault(header[1], {})
            elif match := _INSTRUCTION.match(line):
                results = tuple(
                    Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
                    for dtype, sizes in _ARRAY.findall(match["result"])
                )
                operands = tuple(_NAME.findall(match["operands"]))
                name = match["name"]
                current[name] = Instruction(name, match["operation"], results, operands, line)

    def instructions(self) -> Iterator[Instruction]:
        for computation in self._computations.values():
            yield from computation.values()

    def called_by(self, caller: Instruction) -> list[Computation]:
        names = _NAME.findall(" ".join(_CALLED.findall(caller.line)))
        return [self._computations.get(name, {}) for name in names]

    def largest_array(self) -> Array:
        """By elements. It may exist only inside a fused operation, and never in memory."""
        arrays = (array for instruction in self.instructions() for array in instruction.results)
        return max(arrays, key=lambda array: array.size)

    def attention_kernels(self) -> list[str]:
        """Names those that it calls. With none, attention is plain XLA."""
        marks = {
            "cudnn": ("__cudnn$fmha",),
            "paged": ("tpu_custom_call", "paged_attention"),
            "splash": ("tpu_custom_call", "splash_m"),
        }
        calls = [each.line for each in self.instructions() if each.operation == "custom-call"]
        return [
            name
            for name, words in marks.items()
            if any(all(word in line for word in words) for line in calls)
        ]
