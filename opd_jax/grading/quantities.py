"""Parts a value from its unit."""

import re
import string
from typing import NamedTuple

from opd_jax.grading import notation

# The spellings of one unit are joined by slashes. Other nouns, such as "eggs", count things.
_UNITS = """
    nm/nanometer mm/millimeter cm/centimeter dm/decimeter m/meter km/kilometer in/inch/inches
    ft/foot/feet yd/yard mi/mile mg/milligram g/gm/gram kg/kilogram lb/pound oz/ounce ton/tonne
    ml/milliliter/cc l/liter gal/gallon qt/quart pt/pint cup ha/hectare acre ns/nanosecond
    ms/millisecond s/sec/second min/minute h/hr/hour day wk/week mo/month yr/year
    deg/degree rad/radian c/celsius f/fahrenheit k/kelvin n/newton kn j/joule kj cal/calorie kcal
    w/watt kw mw kwh v/volt kv mv amp/ampere ohm hz/hertz khz mhz ghz ev kev mev gev pa/pascal kpa
    atm mol/mole kb mb gb tb dollar/usd cent euro/eur yen rupee/rs am pm
"""
_SYMBOLS = {name: unit.partition("/")[0] for unit in _UNITS.split() for name in unit.split("/")}
_REWRITTEN = (
    (r"(?<=met|lit)re", "er"),
    (r"\bmph\b", "mi/h"),
    (r"\b(?:kph|kmph)\b", "km/h"),
    (r"\b(?:square|sq)\.? ([a-z]+)|\b([a-z]+) squared", r"\1\2^2"),
    (r"\b(?:cubic|cu)\.? ([a-z]+)|\b([a-z]+) cubed", r"\1\2^3"),
    (r"\b(?:degrees?|deg) (?=[cfk])|[{}]", ""),
    (r" (?:per|an?) ", "/"),
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES["trillion"] = 10**12
_SCALE = re.compile(rf"((?a:{'|'.join(_SCALES)}))s?\b ?", re.IGNORECASE)
_PERCENT = re.compile(r"(?:percent(?:age)?|per cent|pct)\b", re.IGNORECASE)
# These change the value, or take it back.
_NO_UNIT = re.compile(
    rf"\b(?:or|and|to|not|plus|minus|least|most|maybe|perhaps|wrong|incorrect|factorial"
    rf"|{notation.FUNCTIONS})\b"
    r"|^(?:squared|cubed|[ei]|half|halve|third|fourth|fifth|tenth|hundredth)s?(?:$| of\b)",
    re.IGNORECASE,
)

_CURRENCY = re.compile(r"[€£¥₹¢]|\\(?:euro|pounds|yen)\b|\b(?:Rs\.?|USD|EUR) ?(?=\d)")
_DOLLAR = re.compile(r"\\\$|^[^$]*\$\d[^$]*$")
_DEGREE = re.compile(r" ?(?:\^ ?\{? ?\\circ ?\}?|°|\\degree)(?: ?(?:\\\w+ ?\{ ?)?([CF]) ?\}?)?$")
_ORDINAL = re.compile(r"(?<=\d)\^?\{?(?:st|nd|rd|th)\b\}?")
_POWER = r"(?:\^(?:-?\d|\{-?\d\})|[²³])?"
_WORD = rf"[^\W\d_]++\.?{_POWER}"
_WORDS = re.compile(rf"\(?/? ?{_WORD}(?:(?: ?(?:/|\\cdot|-) ?| ){_WORD})*+\)?")
_NUMERAL = re.compile(r"[+-]?(?:\d[\d,]*+(?:\.\d+)?|\.\d+)(?:/\d+| \d+/\d+|[eE][+-]?\d+)?")


class Quantity(NamedTuple):
    value: str
    # The symbols of a known unit, each with its power. Empty for any other.
    unit: frozenset[tuple[str, int]] = frozenset()
    # A word such as "million", which `value` leaves out.
    scale: str = ""

    def has_other_unit(self, other: "Quantity") -> bool:
        both = {name for name, _ in self.unit | other.unit}
        # 20° may be 20°C.
        is_temperature = both in ({"deg", "c"}, {"deg", "f"})
        return bool(self.unit and other.unit and self.unit != other.unit and not is_temperature)

    @property
    def scaled(self) -> str:
        return rf"{self.value} \cdot {_SCALES[self.scale]}" if self.scale else self.value


def currency(answer: str) -> str | None:
    """Returns the currency sign of an answer as it was written, before `notation.bare`."""
    signs = [sign for sign in "€£¥₹¢" if sign in re.sub(r"\bcents?\b", "¢", answer)]
    return signs[0] if signs else "$" if _DOLLAR.search(answer) else None


def split(answer: str) -> Quantity:
    """Takes the unit off a bare answer."""
    answer = _CURRENCY.sub("", answer).strip()
    if (degrees := _DEGREE.search(answer)) and not re.search(notation.FUNCTIONS, answer):
        return Quantity(answer[: degrees.start()], _symbols(degrees[1] or "deg"))
    for command in notation.TEXT_COMMAND.finditer(answer):
        value, words = answer[: command.start()].strip(), answer[command.start() :]
        if re.search(r"[\w)}%]$", value) and (found := _quantity(value, notation.spelled(words))):
            return found
    spelled = _ORDINAL.sub("", notation.spelled(answer))
    if (number := notation.number_in_words(spelled)) is not None:
        return Quantity(str(number))
    if not (numeral := _NUMERAL.match(spelled)):
        return Quantity(answer)
    words = spelled[numeral.end() :]
    if not words:
        return Quantity(spelled)
    if _is_product(words):
        return Quantity(answer)
    return _quantity(numeral[0], words.strip()) or Quantity(answer)


def is_unit(words: str) -> bool:
    """Says whether the words after a number belong to it, as "km" and "million" do."""
    return bool(_symbols(words) or _SCALE.fullmatch(words) or _PERCENT.fullmatch(words))


def _quantity(value: str, words: str) -> Quantity | None:
    if not _WORDS.fullmatch(words) or _NO_UNIT.search(words):
        return None
    if _PERCENT.match(words):
        return Quantity(value + r"\%")
    if scale := _SCALE.match(words):
        rest = words[scale.end() :]
        return None if _SCALE.match(rest) else Quantity(value, _symbols(rest), scale[1].lower())
    return Quantity(value, _symbols(words))


def _is_product(letters: str) -> bool:
    """Says whether what follows a numeral is variables, as in `6m`, `2 n`, `2 ab` and `2 xyz`."""
    first = re.split(r"[\W\d]", letters.strip())[0]
    if not first:
        return False
    if not letters.startswith(" "):
        return (len(first) == 1 and "/" not in letters) or not _symbols(letters)
    if len(first) == 1:
        return first not in "mgshLNJWVK" and first.isascii()
    is_pair = len(first) == 2 and letters.strip() == first
    return not _symbols(first) and (is_pair or first.lower() in string.ascii_lowercase)


def _symbols(words: str) -> frozenset[tuple[str, int]]:
    words = words.lower().strip("() ").replace("²", "^2").replace("³", "^3").replace(r"\cdot", " ")
    for pattern, replacement in _REWRITTEN:
        words = re.sub(pattern, replacement, words)
    found = set()
    for slash, name, power in re.findall(r"(/?) ?([^\W\d_]+)\.?(?:\^(-?\d))?", words):
        symbol = _SYMBOLS.get(name) or (len(name) > 2 and _SYMBOLS.get(name.removesuffix("s")))
        if not symbol:
            return frozenset()
        found.add((symbol, int(power or 1) * (-1 if slash else 1)))
    return frozenset(found)
