"""A workbook's cells are read as they are shown."""

import datetime
import zipfile

import openpyxl
import pytest

from opd_jax import UserError
from opd_jax.config import schema
from opd_jax.data import loading
from opd_jax.data.reading import sheet_rows

DAY = datetime.datetime(2020, 1, 2)
HEADER = ["Question", "Answer"]
SHOWN = [
    ("070", "@", "070"),
    (70, "000", "070"),
    (42.0, "General", "42"),
    (0, "General", "0"),
    (0.1 + 0.2, "General", "0.3"),
    (-1e-7, "General", "-0.0000001"),
    (2.5, "0.00", "2.50"),
    (0.125, "0.00", "0.13"),
    (1.5, "0.0##", "1.5"),
    (0.4, "0%", "40%"),
    (0.075, "0.0%", "7.5%"),
    (40, '0"%"', "40%"),
    (1234567, "#,##0", "1,234,567"),
    (-18, '"$"#,##0.00', "-$18.00"),
    (-18, "0;[Red]0", "-18"),
    (18, r"0\ [$€-407]", "18 €"),
    (18, '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"_);_(@_)', "$18"),
    (0.5, "# ?/?", "1/2"),
    (2.75, r"#\ ??/??", "2 3/4"),
    (12345, "0.00E+00", "1.23E+04"),
    (True, "General", "TRUE"),
    (DAY, "mm-dd-yy", "2020-01-02"),
    (DAY, "YYYY-MM-DD HH:MM:SS", "2020-01-02"),
    (DAY, "dd/mm/yyyy", "02/01/2020"),
    (DAY, r"[$-409]mmmm\ d\,\ yyyy;@", "January 2, 2020"),
    (datetime.time(2, 30), "h:mm", "2:30"),
    (datetime.time(14, 5), "h:mm AM/PM", "2:05 PM"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
]


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def load(tmp_path):
    def save_and_load(book, **options):
        book.save(tmp_path / "a.xlsx")
        problems = loading.load(schema.Data(str(tmp_path / "a.xlsx")), **options)
        return [(problem.text, problem.answer) for problem in problems]

    return save_and_load


def test_numbers_and_dates_are_read_as_shown(load):
    book = workbook(sums=[HEADER, *([form, value] for value, form, _ in SHOWN)])
    for number, (_, form, _) in enumerate(SHOWN, 2):
        book["sums"].cell(number, 2).number_format = form
    assert load(book) == [(form, text) for _, form, text in SHOWN]


def test_every_visible_sheet_with_a_header_is_read_below_its_title(load, caplog):
    book = workbook(
        notes=[["Made in May"]],
        one=[["Week 3"], [], [None, *HEADER], [None, 'a,\n"b"', 1], [], [None, "c"]],
        old=[HEADER, ["x", 0]],
        two=[["answer", "prompt", "rate"], [2, "d", "#DIV/0!"]],
    )
    book["old"].sheet_state = "hidden"
    assert load(book) == [('a,\n"b"', "1"), ("c", None), ("d", "2")]
    assert "not read: notes" in caplog.text


def test_a_merged_cell_belongs_to_each_of_its_rows(load):
    book = workbook(sums=[["Week 3"], HEADER, [], ["a", 1], ["b"], ["c"]])
    for cells in ("A1:B1", "A2:A3", "B2:B3", "B4:B5"):
        book["sums"].merge_cells(cells)
    assert load(book) == [("a", "1"), ("b", "1"), ("c", None)]


def test_sheets_that_are_splits_are_kept_apart(load):
    book = workbook(Test=[HEADER, ["a", 1]], Train=[HEADER, ["b", 2]])
    assert (load(book), load(book, default_split="test")) == ([("b", "2")], [("a", "1")])


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ([HEADER, ["a\nb", 1], [None, 2]], "row 3: there is no prompt"),
        ([HEADER, ["a", "=1+1"]], "row 2: .*a formula with no saved result"),
        ([HEADER, ["a", "#N/A"]], "row 2: .*the error #N/A"),
        ([["text", "label"], ["a", 1]], "row 1: no header names a prompt column"),
    ],
)
def test_a_broken_row_gets_its_sheet_and_number(load, rows, complaint):
    with pytest.raises(UserError, match=f"a.xlsx, sheet sums, {complaint}"):
        load(workbook(sums=rows))


def test_a_huge_workbook_and_another_archive_are_refused(load, monkeypatch, tmp_path):
    monkeypatch.setattr(sheet_rows, "MAX_UNPACKED_BYTES", 30_000)
    with pytest.raises(UserError, match="over the limit of 30,000 bytes"):
        load(workbook(sums=[HEADER, ["x" * 30_000, 1]]))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "prompt\na")
    with pytest.raises(UserError, match="Unpack it"):
        loading.load(schema.Data(str(tmp_path / "a.zip")))
