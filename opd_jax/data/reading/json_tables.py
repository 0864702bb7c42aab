"""The rows of a JSON object that holds a whole table, as pandas and data sets' authors save one."""

from typing import Any

from opd_jax.data.reading.columns import CONTEXT, STEM, SYSTEM, column_name
from opd_jax.data.reading.layout import Layout
from opd_jax.data.reading.references import TypedNumber

_SHARED = (*SYSTEM, *CONTEXT)
_ABOUT = ("instruction", "input", "query", *STEM)


def rows_inside(table: dict[str, Any], layout: Layout) -> list[Any]:
    """Returns nothing if the object is a row itself."""
    if layout.has_prompt(table):
        # Beside a list of rows, an "instruction" or a "goal" is about them all.
        is_shared = not layout.has_prompt(name for name in table if column_name(name) not in _ABOUT)
        return _by_column(table, layout) or (_listed(table, layout) if is_shared else [])
    columns, data = table.get("columns", []), table.get("data", [])
    if _all(columns, str) and _all(data, list) and {len(row) for row in data} == {len(columns)}:
        return [_row(columns, cells) for cells in data]  # pandas' orient="split".
    if _all(list(table.values()), dict) and all(map(layout.has_prompt, table.values())):
        return [_row(row, row.values()) for row in table.values()]  # Each under its id.
    return _listed(table, layout)


def _listed(table: dict[str, Any], layout: Layout) -> list[Any]:
    """Returns the one list of rows, each with the text that the object gives them all."""
    lists = [name for name, value in table.items() if _are_rows(name, value, layout)]
    if len(lists) != 1:
        return []
    rows = table[lists[0]]
    if isinstance(rows[0], str):
        # As in RACE's files, "questions" may have "options" and "answers" beside them.
        beside = {
            name.removesuffix("s") if name in ("answers", "solutions") else name: value
            for name, value in table.items()
            if isinstance(value, list) and len(value) == len(rows)
        }
        beside["prompt" if lists[0] == "data" else lists[0].removesuffix("s")] = beside.pop(
            lists[0]
        )
        rows = [_row(beside, cells) for cells in zip(*beside.values(), strict=True)]
    shared = {k: v for k, v in table.items() if column_name(k) in _SHARED and isinstance(v, str)}
    return [shared | row if isinstance(row, dict) else row for row in rows]


def _by_column(table: dict[str, Any], layout: Layout) -> list[Any]:
    columns = list(table.values())
    prompts = next(column for name, column in table.items() if layout.has_prompt([name]))
    if _all(columns, dict) and all(column.keys() == prompts.keys() for column in columns):
        # pandas' default. A message, or one column with other keys, is a row's nested prompt.
        if (len(columns) > 1 and "content" not in prompts) or all(map(str.isdecimal, prompts)):
            return [_row(table, (column[key] for column in columns)) for key in prompts]
        return []
    # Objects among the prompts would be one row's messages.
    is_table = _all(columns, list) and not any(isinstance(prompt, dict) for prompt in prompts)
    if is_table and {len(column) for column in columns} == {len(prompts)}:
        return [_row(table, cells) for cells in zip(*columns, strict=True)]
    return []


def _are_rows(name: str, value: Any, layout: Layout) -> bool:
    if _all(value, str):
        return name == "data" or layout.has_prompt([name.removesuffix("s")])
    return isinstance(value, list) and _all(value[:1], dict) and layout.has_prompt(value[0])


def _all(values: Any, kind: type) -> Any:
    return isinstance(values, list) and values and all(isinstance(item, kind) for item in values)


def _row(names: Any, cells: Any) -> dict[str, Any]:
    # Where a column has a gap, pandas writes its whole numbers as 5.0.
    plain = (
        float(cell) if type(cell) is TypedNumber and cell.is_integer() else cell for cell in cells
    )
    return dict(zip(names, plain, strict=True))
