"""Reads a compiled program's text: what its token loop exchanges, and which arrays it has."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from opd_jax.rollout.sampler import TOKEN_LOOP

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (?P<result>\(.*?\)|\S+) (?P<operation>[a-z\-]+)\(")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_CALLED = re.compile(
    r"\b(?:calls|body|condition|to_apply|\w+_computations?)=\{?((?:%[^\s,}]+(?:, )?)+)"
)
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-done)?"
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
    operation: str
    results: tuple[Array, ...]
    line: str


@dataclasses.dataclass(frozen=True)
class Collective:
    operation: str
    results: tuple[Array, ...]
    # In one decoding step. The attempts of top-p count once.
    count: int


class Program:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[Instruction]] = {}
        current: list[Instruction] = []
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                current = self._computations.setdefault(header[1], [])
            elif match := _INSTRUCTION.match(line):
                results = tuple(
                    Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
                    for dtype, sizes in _ARRAY.findall(match["result"])
                )
                current.append(Instruction(match["operation"], results, line))

    def instructions(self) -> Iterator[Instruction]:
        for computation in self._computations.values():
            yield from computation

    def largest_array(self) -> Array:
        """By elements. It may exist only inside a fused operation, and never in memory."""
        arrays = (array for instruction in self.instructions() for array in instruction.results)
        return max(arrays, key=lambda array: array.size)

    def decoding_step(self, layers: int, loop: int = 0) -> Iterator[tuple[Instruction, int]]:
        """What runs for each token, and how often. Outside a TPU there can be several loops."""
        loops = [
            instruction
            for instruction in self.instructions()
            if instruction.operation == "while" and f'/{TOKEN_LOOP}/while"' in instruction.line
        ]
        if not loops:
            raise ValueError(f"The program has no loop named {TOKEN_LOOP}.")
        return self._inside(loops[loop], 1, layers)

    def _inside(
        self, caller: Instruction, count: int, layers: int
    ) -> Iterator[tuple[Instruction, int]]:
        for name in re.findall(r"%([^\s,}]+)", " ".join(_CALLED.findall(caller.line))):
            for instruction in self._computations.get(name, ()):
                yield instruction, count
                is_scan = instruction.operation == "while" and '/layers/while"' in instruction.line
                yield from self._inside(instruction, count * (layers if is_scan else 1), layers)

    def decoding_collectives(self, layers: int) -> list[Collective]:
        counts: collections.Counter[tuple[str, tuple[Array, ...]]] = collections.Counter()
        for instruction, count in self.decoding_step(layers):
            if match := _COLLECTIVE.fullmatch(instruction.operation):
                counts[match[1], instruction.results] += count
        return [Collective(*kind, count) for kind, count in counts.most_common()]
