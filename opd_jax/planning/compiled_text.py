"""A compiled program's text shows its arrays, and what each token loop reads and exchanges."""

import collections
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from opd_jax.sampling.sampler import TOKEN_LOOP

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
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-done)?"
)
_CONTROL = ("while", "conditional", "call")
# These only give an array another name.
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
# Of their first operand, the first kind reads as much as it returns, and the second nothing.
_SLICING = ("slice", "dynamic-slice", "gather")
_IN_PLACE = ("scatter", "dynamic-update-slice")
# No other array that a token loop carries has this many axes.
_CACHE_AXES = 4


class Array(NamedTuple):
    """This is an array as one device holds it."""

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


class CompiledText:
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

    def loops_over_tokens(self) -> list[Instruction]:
        mark = f'/{TOKEN_LOOP}/while"'
        return [x for x in self.instructions() if x.operation == "while" and mark in x.line]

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


class Collective(NamedTuple):
    operation: str
    results: tuple[Array, ...]
    times: int


class TokenLoop(NamedTuple):
    """The figures are for one pass on one device. An inner loop's body counts once."""

    # The keys of one layer.
    cache: Array | None
    # What its operations take from memory. A kernel for pages reads the live ones on top.
    bytes_read: int
    cache_bytes_read: int
    collectives: list[Collective]
    # By operation, how often it writes a new array of the cache's size.
    cache_copies: dict[str, int]


def token_loops(program: CompiledText) -> list[TokenLoop]:
    """Measures the loops over tokens. An accelerator's program has one."""
    loops = [_measure(program, loop) for loop in program.loops_over_tokens()]
    if not loops:
        raise ValueError(f"The program has no loop named {TOKEN_LOOP}.")
    return loops


def _measure(program: CompiledText, loop: Instruction) -> TokenLoop:
    carried = [array for array in loop.results if len(array.shape) >= _CACHE_AXES]
    cache = max(carried, key=lambda array: array.size, default=None)
    is_cache, read, cache_read = functools.partial(_is_like, cache), 0, 0
    exchanged = collections.Counter[tuple[str, tuple[Array, ...]]]()
    copies = collections.Counter[str]()
    for instruction, around in _operations(program, loop):
        if match := _COLLECTIVE.fullmatch(instruction.operation):
            exchanged[match[1], instruction.results] += 1
        if instruction.operation.endswith("-done"):
            continue
        is_paged_kernel = any(
            mark in instruction.line for mark in ("tpu_custom_call", "__cudnn$fmha")
        )
        for place, name in enumerate(instruction.operands):
            for array in around[name].results:
                if not (is_paged_kernel and is_cache(array)):
                    size = min(array.bytes, _read(program, instruction, place, array))
                    read += size
                    cache_read += size * is_cache(array)
        parts = [instruction, *_fused(program, instruction).values()]
        updated = [a for part in parts if part.operation in _IN_PLACE for a in part.results]
        made, kept = (sum(map(is_cache, arrays)) for arrays in (instruction.results, updated))
        if made > kept:
            copies[instruction.operation] += made - kept
    collectives = [Collective(*kind, times) for kind, times in exchanged.most_common()]
    return TokenLoop(cache, read, cache_read, collectives, dict(copies))


def _is_like(cache: Array | None, array: Array) -> bool:
    """Says whether it may be the cache in another shape, or in another type."""
    if cache is None or array.size != cache.size:
        return False
    return array.dtype == cache.dtype or sorted(array.shape) == sorted(cache.shape)


def _operations(
    program: CompiledText, caller: Instruction
) -> Iterator[tuple[Instruction, Computation]]:
    """Yields what does work inside `caller`, with its computation."""
    for computation in program.called_by(caller):
        for instruction in computation.values():
            if instruction.operation in _CONTROL:
                yield from _operations(program, instruction)
            elif instruction.operation not in _FREE:
                yield instruction, computation


def _fused(program: CompiledText, instruction: Instruction) -> Computation:
    return program.called_by(instruction)[0] if instruction.operation == "fusion" else {}


def _read(program: CompiledText, instruction: Instruction, place: int, array: Array) -> int:
    """Returns the bytes that `instruction` takes of `array`, its operand at `place`."""
    if inner := _fused(program, instruction):
        (parameter,) = (each for each in inner.values() if f" parameter({place})" in each.line)
        return _read_by_users(program, inner, parameter, array)
    if place == 0 and instruction.operation in _SLICING:
        return instruction.results[0].size * array.bytes // max(array.size, 1)
    return 0 if place == 0 and instruction.operation in _IN_PLACE else array.bytes


def _read_by_users(
    program: CompiledText, inner: Computation, value: Instruction, array: Array
) -> int:
    """Inside a fusion, a change of shape or type computes only the elements that are asked for."""
    uses = [
        (user, place)
        for user in inner.values()
        for place, name in enumerate(user.operands)
        if name == value.name
    ]
    if not uses and value.operation != "parameter":  # It is the fusion's result.
        return array.bytes
    return sum(
        _read_by_users(program, inner, user, array)
        if user.operation in ("bitcast", "reshape", "transpose", "convert")
        else _read(program, user, place, array)
        for user, place in uses
    )
