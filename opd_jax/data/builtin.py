"""Generates rows, so that a first run needs no data."""

import itertools

from opd_jax.errors import UserError, suggestion

Rows = list[dict[str, str]]


def _sums(largest: int = 40) -> Rows:
    pairs = itertools.product(range(1, largest + 1), repeat=2)
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]


def _short_sums() -> Rows:
    # In the rows and not in the demo's config, so that it stays out of a user's own prompts.
    return [{"system": "Answer in one short sentence."} | row for row in _sums(20)]


def _word_problems() -> Rows:
    things = itertools.cycle(
        ["pencils", "apples", "tickets", "marbles", "stamps", "candles", "cups"]
    )
    rows = []
    for boxes, each, sold in itertools.product(range(4, 20), range(6, 22), range(2, 22)):
        thing = next(things)
        text = (
            f"A shop has {boxes} boxes with {each} {thing} in each. It sells {sold} {thing}. "
            f"How many {thing} are left?"
        )
        rows.append({"prompt": text, "answer": str(boxes * each - sold)})
    return rows


_GENERATORS = {"sums": _sums, "short_sums": _short_sums, "word_problems": _word_problems}


def generate(name: str) -> Rows:
    if name not in _GENERATORS:
        known = [f"builtin:{known_name}" for known_name in _GENERATORS]
        raise UserError(f"There is no builtin:{name}. {suggestion(f'builtin:{name}', known)}")
    return _GENERATORS[name]()
