"""Writes a spreadsheet's number, date or time as its cell shows it. openpyxl only reads formats."""

import datetime
import decimal
import re
from fractions import Fraction
from typing import Any

_TEXT = r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]'
# Colours, conditions and padding.
_UNSEEN = r"\[[^\]]*\]|[_*]."
_NUMBER_PARTS = re.compile(
    rf"{_TEXT}|{_UNSEEN}|(?P<code>General|@|(?:[#0]+\\? )?[#?]+/(?:[#?]+|\d+)"
    r"|\.?[#0?][#0?,.]*(?:E[+-]0+)?)",
    re.IGNORECASE,
)
_DATE_PARTS = re.compile(
    rf"(?P<code>\[(?:h+|m+|s+)\]|AM/PM|y+|m+|d+|h+|s+|(?<=s)\.0+)|{_TEXT}|{_UNSEEN}", re.IGNORECASE
)
_SECTION_END = re.compile(r';(?=(?:[^"]*"[^"]*")*[^"]*$)')
# The first two follow the reader's country. pandas and openpyxl give every date one of the others.
_DEFAULT_DATES = ("mm-dd-yy", "m/d/yy h:mm", "yyyy-mm-dd hh:mm:ss", "yyyy-mm-dd h:mm:ss")
_DATE_CODES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
_EXACT = decimal.Context(prec=400, rounding=decimal.ROUND_HALF_UP)


def shown(value: Any, form: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    sections = _SECTION_END.split(form[:255])
    if not isinstance(value, int | float):
        return _moment(value, sections[0])
    # A spreadsheet shows 15 digits, which hides that 0.1 + 0.2 is not 0.3.
    number = decimal.Decimal(value if isinstance(value, int) else f"{value:.15g}")
    # Negative numbers and zero may have formats of their own. A zero is kept where a dash hides it.
    own = sections[1] if number < 0 and len(sections) > 1 else ""
    if re.search(r"[-(]", re.sub(_UNSEEN, "", own)):
        return _number(-number, own)
    return "-" * (number < 0) + _number(abs(number), sections[0])


def _literal(part: re.Match[str]) -> str:
    return part["quoted"] or part["escaped"] or part["currency"] or ""


def _number(number: decimal.Decimal, form: str) -> str:
    # A format with several groups of digits, such as a telephone number's, is not followed.
    if sum(bool(part["code"]) for part in _NUMBER_PARTS.finditer(form)) != 1:
        form = "General"
    if "%" in _NUMBER_PARTS.sub("", form):
        number *= 100
    return _NUMBER_PARTS.sub(
        lambda part: _digits(number, part["code"]) if part["code"] else _literal(part), form
    ).strip()


def _digits(number: decimal.Decimal, code: str) -> str:
    if code.lower() in ("general", "@"):
        return f"{number.normalize(_EXACT):f}"
    if "/" in code:
        return _fraction(Fraction(number), code)
    code, _, exponent = code.upper().partition("E")
    whole, _, decimals = code.rstrip(",").partition(".")
    if exponent:
        return f"{float(number):.{len(decimals)}E}"
    number = number.scaleb(-3 * (len(code) - len(code.rstrip(","))))
    rounded = number.quantize(decimal.Decimal(1).scaleb(-len(decimals)), context=_EXACT)
    before, _, after = f"{rounded:{',' * (',' in whole)}f}".partition(".")
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    return before.zfill(whole.count("0")) + (after and f".{after}")


def _fraction(exact: Fraction, code: str) -> str:
    if (below := code.partition("/")[2]).isdecimal():
        numerator, denominator = round(exact * int(below)), int(below)
    else:
        numerator, denominator = exact.limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    whole, rest = divmod(numerator, denominator)
    if not rest:
        return str(whole)
    return (
        f"{whole} {rest}/{denominator}" if whole and " " in code else f"{numerator}/{denominator}"
    )


def _moment(value: Any, form: str) -> str:
    start = datetime.datetime(1899, 12, 31)
    if isinstance(value, datetime.timedelta):
        moment = start + value
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(start, value)
    else:
        moment = datetime.datetime.fromisoformat(value.isoformat())
    codes = [part["code"].lower() for part in _DATE_PARTS.finditer(form) if part["code"]]
    if form.replace("\\", "").lower() in (*_DEFAULT_DATES, "general"):
        return str(value).removesuffix(" 00:00:00")
    pieces = (_piece(moment, moment - start, codes, index) for index in range(len(codes)))
    return _DATE_PARTS.sub(lambda part: next(pieces) if part["code"] else _literal(part), form)


def _piece(moment: datetime.datetime, span: datetime.timedelta, codes: list[str], at: int) -> str:
    code, before, after = codes[at], ["", *codes][at], [*codes, ""][at + 1]
    if code == "am/pm":
        return "PM" if moment.hour >= 12 else "AM"
    if code in _DATE_CODES:
        return moment.strftime(_DATE_CODES[code])
    if code[0] == ".":
        return f".{moment.microsecond:06}"[: len(code)]
    if code[0] == "[":
        seconds = {"h": 3600, "m": 60, "s": 1}[code[1]]
        return str(int(span.total_seconds() // seconds)).zfill(len(code) - 2)
    number = {
        "y": moment.year,
        # Beside hours or seconds, m is the minute.
        "m": moment.minute if "h" in before or "s" in after else moment.month,
        "d": moment.day,
        "h": (moment.hour % 12 or 12) if "am/pm" in codes else moment.hour,
        "s": moment.second,
    }[code[0]]
    return str(number).zfill(min(len(code), 2))
