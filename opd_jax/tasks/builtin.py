"""Problems that the package generates, so that a first run needs no data."""

import itertools

from opd_jax.errors import UserError, suggestion
from opd_jax.tasks.problem import Problem


def _sums() -> list[Problem]:
    pairs = itertools.product(range(1, 41), repeat=2)
    return [Problem.from_text(f"What is {a} + {b}?", str(a + b)) for a, b in pairs]


def _word_problems() -> list[Problem]:
    things = itertools.cycle(
        ["pencils", "apples", "tickets", "marbles", "stamps", "candles", "cups"]
    )
    problems = []
    for boxes, each, sold in itertools.product(range(4, 20), range(6, 22), range(2, 22)):
        thing = next(things)
        text = (
            f"A shop has {boxes} boxes with {each} {thing} in each. It sells {sold} {thing}. "
            f"How many {thing} are left?"
        )
        problems.append(Problem.from_text(text, str(boxes * each - sold)))
    return problems


_GENERATORS = {"sums": _sums, "word_problems": _word_problems}


def generate(name: str) -> list[Problem]:
    if name not in _GENERATORS:
        known = [f"builtin:{known_name}" for known_name in _GENERATORS]
        raise UserError(f"There is no builtin:{name}. {suggestion(f'builtin:{name}', known)}")
    return _GENERATORS[name]()
