"""The examples of `sales`: a user's CSV file, or a generated table of shops and days."""

import difflib
import logging
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshipu import UserError
from meshipu.data import Examples

from ._table import Column, normal_form, read_table

_BLANK = 2**31 - 1  # Without `buckets`, every other code is below it.


def generate(buckets: int, rows: int = 20_000, shops: int = 50) -> Examples:
    """Generated data, not real sales. Each shop has its own level and response to promotions."""
    rng = np.random.default_rng(0)
    shop, weekday = rng.integers(shops, size=rows), rng.integers(7, size=rows)
    promotion, temperature = rng.integers(2, size=rows), rng.normal(12, 8, rows)
    log_sales = (
        rng.normal(8, 0.4, shops)[shop]
        + rng.normal(0, 0.2, 7)[weekday]
        + rng.uniform(0, 0.5, shops)[shop] * promotion
        - ((temperature - 18) / 30) ** 2
        + rng.normal(0, 0.05, rows)
    )
    features = {
        "shop": (shop % (buckets or _BLANK)).astype(np.int32),
        "weekday": (weekday % (buckets or _BLANK)).astype(np.int32),
        "promotion": promotion.astype(np.float32),
        "temperature": temperature.astype(np.float32),
    }
    return Examples(features, np.exp(log_sales).astype(np.float32), "the generated sales")


def read(path: Path, params: Mapping[str, Any]) -> Examples:
    """Numbers become float32 and categories int32.

    A cell's code depends on no other row, so a later file is read as the training file was.
    """
    target, buckets = normal_form(params["target"]), params["buckets"]
    columns = read_table(path, target)
    categorical, ignored = _names(params["categorical"]), _names(params["ignore"])
    # A file to predict from may lack the target, and the columns that training ignored.
    expected = categorical | ignored if target in columns else categorical
    for name in sorted(expected - set(columns)):
        hints = [f" Did you mean {x!r}?" for x in difflib.get_close_matches(name, columns, n=1)]
        raise UserError(f"{path} has no column {name!r}.{''.join(hints)}")
    labels = _labels(columns.pop(target), params) if target in columns else None
    features: dict[str, np.ndarray] = {}
    kinds = {
        name: "category" if name in categorical else column.kind()
        for name, column in columns.items()
        if name not in ignored
    }
    summary = ", ".join(f"{name} ({kind})" for name, kind in kinds.items())
    logging.getLogger("meshipu").info("The features of %s are %s.", path, summary)
    for name, kind in kinds.items():
        column = columns[name]
        if kind == "number":
            features[_key(name)] = column.numbers(params["decimal"]).astype(np.float32)
        elif kind == "category":
            features[_key(name)] = _codes(column.cells, buckets)
        else:
            dates = column.dates(params["date_format"])
            for part, form in ("weekday", "%u"), ("day", "%d"), ("month", "%m"):
                cells = [date.strftime(form) if date else "" for date in dates]
                features[f"{_key(name)}.{part}"] = _codes(cells, buckets)
    if not features:
        raise UserError(f"{path} has no column left to predict {target} from.")
    if labels is None:
        return Examples(features, None, f"{path} (no values under the `target` name, {target!r})")
    return Examples(features, labels, str(path))


def _names(text: str) -> set[str]:
    return {normal_form(name) for name in text.split("+") if name.strip()}


def _labels(column: Column, params: Mapping[str, Any]) -> np.ndarray | None:
    if not any(column.cells):
        return None
    values = column.numbers(params["decimal"])
    for row in np.flatnonzero(~(values >= 0)):
        raise column.refuse(int(row), "but the target must be a number, and not negative.")
    return values.astype(np.float32)


def _codes(cells: list[str], buckets: int) -> np.ndarray:
    """Whole numbers are their own codes, and text has its CRC-32. Both wrap at `buckets`."""

    def code(cell: str) -> int:
        if not (cell or buckets):
            return _BLANK
        whole = re.fullmatch(r"(\d{1,18})([.,]0{1,2})?", cell)
        return (int(whole[1]) if whole else zlib.crc32(cell.encode())) % (buckets or _BLANK)

    codes = {cell: code(cell) for cell in set(cells)}
    return np.array([codes[cell] for cell in cells], np.int32)


def _key(name: str) -> str:
    """A column's name in the letters that a variable's name may have. No two names share one."""
    key = re.sub("[^a-z0-9_]", "_", name).lstrip("_")
    return key if key == name else f"{key or 'column'}-{zlib.crc32(name.encode()):08x}"
