"""Reads a CSV file as columns of numbers, dates and categories.

A value that could be read in two ways stops the reading, with the option that settles it.
"""

import csv
import datetime
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meshipu import UserError
from meshipu.data import read_text

_MISSING = {"", "-", "#n/a", "n/a", "na", "nan", "null"}
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LIKE_A_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}([ t].*)?|\d\d?\W+{_MONTH}\W+\d+|{_MONTH}\W+\d\d?\W+\d+"
)
_LIKE_A_NUMBER = re.compile(r"[\W_]*\d[\d\W_]*(e[-+]?\d+)?")
_CURRENCY = re.compile(r"\s*[$£¥€₹]\s*")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_DOTTED_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}\.\d{3}\D*")
_THOUSANDS = {"point": ",", "comma": "."}


def normal_form(text: str) -> str:
    """Names and categories are compared without regard to case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Column:
    """The cells under one name, in normal form, with "" for those that are missing."""

    name: str
    cells: list[str]
    lines: list[int]
    path: Path
    delimiter: str

    def kind(self) -> str:
        """One cell like a date, or like a number, is enough: a typo must not make a category."""
        values = set(self.cells)
        if any(map(_LIKE_A_DATE.fullmatch, values)):
            return "date"
        bare = {_CURRENCY.sub("", value) for value in values}
        return "number" if bare == {""} or any(map(_LIKE_A_NUMBER.fullmatch, bare)) else "category"

    def numbers(self, decimal: str) -> np.ndarray:
        """`decimal` is "point", "comma", or "" for plain numbers only. Missing cells are NaN."""
        advice = (
            "For thousands separators or decimal commas, give --params=decimal=point or "
            f"decimal=comma. If these are labels, give --params=categorical={self.name}."
        )
        # Spreadsheets write semicolons where the decimal mark is a comma.
        dotted = [row for row, cell in enumerate(self.cells) if "." in cell]
        in_doubt = self.delimiter == ";" and not decimal and dotted
        if in_doubt and all(_DOTTED_THOUSANDS.fullmatch(self.cells[row]) for row in dotted):
            raise self.refuse(dotted[0], f"whose point may mark thousands. {advice}")
        return np.array(self._parse(lambda text: _number(text, decimal), "a number", advice))

    def dates(self, form: str) -> list[datetime.datetime | None]:
        """`form` is a `strptime` format, or "" for ISO 8601."""

        def parse(text: str) -> datetime.datetime | None:
            if not text:
                return None
            if form:
                return datetime.datetime.strptime(text, form)
            return datetime.datetime.fromisoformat(text.upper().replace("/", "-"))

        advice = "Give its form, such as --params=date_format=%d/%m/%Y."
        return self._parse(parse, f"a date like {form or '2024-12-31'}", advice)

    def refuse(self, row: int, problem: str) -> UserError:
        cell = repr(self.cells[row]) if self.cells[row] else "missing"
        return UserError(f"{self.path}, line {self.lines[row]}: {self.name} is {cell}, {problem}")

    def _parse(self, parse: Callable[[str], Any], wanted: str, advice: str) -> list[Any]:
        parsed = {}
        for cell in dict.fromkeys(self.cells):
            try:
                parsed[cell] = parse(cell)
            except ValueError:
                problem = f"which cannot be read as {wanted}. {advice}"
                raise self.refuse(self.cells.index(cell), problem) from None
        return [parsed[cell] for cell in self.cells]


def read_table(path: Path, known_name: str) -> dict[str, Column]:
    """Returns the columns by name. Any titles above the header, and empty rows, are passed over.

    The header is the first row that has `known_name`, or else the first with several cells.
    """
    text = read_text(path)
    start = text[:65536].splitlines()[:50]
    delimiter = max("\t;|,", key=lambda mark: _fit(start, mark))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [*map(normal_form, row)]) for row in reader]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {reader.line_num}: the quoting is wrong ({error})."
        ) from None
    rows = [(line, row) for line, row in rows if any(row)]
    first = _header_index([row for _, row in rows], known_name)
    if first is None or first + 1 == len(rows):
        raise UserError(f"{path} needs a header that names several columns, and rows under it.")
    (header_line, names), *body = rows[first:]
    while not names[-1]:
        names.pop()
    for line, row in body:
        if len(row) < len(names) or any(row[len(names) :]):
            raise UserError(
                f"{path}, line {line}: there are {len(row)} cells, but the header on line "
                f"{header_line} has {len(names)}."
            )
    if next(filter(None, body[-1][1])).rstrip(":") in ("total", "totals", "grand total", "sum"):
        raise UserError(f"{path}, line {body[-1][0]}: a row of totals is no example. Remove it.")
    lines = [line for line, _ in body]
    columns = {}
    for index, name in enumerate(names):
        cells = ["" if row[index] in _MISSING else row[index] for _, row in body]
        if name in columns or (not name and index and any(cells)):
            raise UserError(f"{path}: column {index + 1} needs a name of its own, not {name!r}.")
        if name:  # A first column without a name only numbers the rows.
            columns[name] = Column(name, cells, lines, path, delimiter)
    return columns


def _header_index(rows: list[list[str]], known_name: str) -> int | None:
    wide = [index for index, row in enumerate(rows[:50]) if sum(map(bool, row)) > 1]
    return next((index for index in wide if known_name in rows[index]), min(wide, default=None))


def _fit(lines: list[str], delimiter: str) -> tuple[int, int]:
    """How many of the lines a delimiter splits into the same number of cells, and that number."""
    widths = Counter(len(re.sub('"[^"]*"', "", line).split(delimiter)) for line in lines)
    return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))


def _number(text: str, decimal: str) -> float:
    if not text:
        return math.nan
    text = _CURRENCY.sub("", text.replace("\N{MINUS SIGN}", "-"))
    if text.endswith("%"):
        return _number(text[:-1].strip() or "none", decimal) / 100
    marks = f"[ '{_THOUSANDS.get(decimal, '')}]"
    if grouped := re.match(rf"[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+(?!\d)", text):
        text = re.sub(marks, "", grouped[0]) + text[grouped.end() :]
    if decimal == "comma":
        text = text.translate(str.maketrans(",.", ".,"))
    if not _PLAIN.fullmatch(text) or abs(float(text)) > float(np.finfo(np.float32).max):
        raise ValueError(text)
    return float(text)
