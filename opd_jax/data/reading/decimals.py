"""Numbers in a table with semicolons, where a comma is mostly the decimal sign."""

import re

from opd_jax.data.reading.references import DecimalComma
from opd_jax.data.reading.rows import BadRow


def _number(digits: str) -> re.Pattern[str]:
    """Returns a pattern for a cell that is one number, with any sign and unit."""
    return re.compile(rf"[-+\u2212€$£ ]*(?:{digits})[^\d,]*")


_COMMA = _number(r"(?:\d{1,3}(?:[. \xa0\u202f]\d{3})+|\d+),\d+(?:[eE][-+]?\d+)?")
_POINT = _number(r"[\d,]*\.\d+|\d{1,3}(?:,\d{3}){2,}")
_EITHER = _number(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_BY_POINTS = _number(r"[1-9]\d{0,2}(?:\.\d{3})+")


class DecimalSign:
    """Learns from a table's first lines whether `1,250` and `1.250` are thousands."""

    def __init__(self, lines: list[str]) -> None:
        cells = [cell.strip('" \r\n') for line in lines for cell in line.split(";")]
        clear = [cell for cell in cells if not _EITHER.fullmatch(cell)]
        self._is_comma = any(map(_COMMA.fullmatch, clear))
        self._is_point = any(map(_POINT.fullmatch, clear))

    def read(self, cell: str) -> str:
        if self._is_comma and not self._is_point and _GROUPED_BY_POINTS.fullmatch(cell):
            return DecimalComma(cell)
        if not _COMMA.fullmatch(cell):
            return cell
        if not _EITHER.fullmatch(cell):
            return DecimalComma(cell)
        if self._is_comma == self._is_point:
            raise BadRow(
                f"in a table with semicolons, the answer {cell} can be read in two ways. Write it "
                f"as {cell.replace(',', '')}, or with a fourth decimal place."
            )
        return DecimalComma(cell) if self._is_comma else cell
