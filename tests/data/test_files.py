import gzip

import numpy as np
import pytest

from meshipu import UserError
from meshipu.data import read_text

TEXTS = [
    "The café opens at nine.\n\n  “Quoted”, 日本語 \U0001f527\n",
    "Съешь ещё этих мягких французских булок\nда выпей чаю\n",  # noqa: RUF001
    "一二三。天下第一。上下一心。\n一言为定。\n",
    "plain",
]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_encodings_marks_and_line_ends_give_one_text(tmp_path, text, encoding, mark):
    path = tmp_path / "book.txt"
    for line_end in ("\n", "\r\n", "\r", "\r\r\n"):
        path.write_bytes((mark + text.replace("\n", line_end)).encode(encoding))
        assert read_text(path) == text


def test_gzipped_and_joined_files_are_read(tmp_path):
    path = tmp_path / "book"
    path.write_bytes(gzip.compress("\ufeffone\n\ufefftwo\n".encode()))
    assert read_text(path) == "one\ntwo\n"


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("A long line that ends in é".encode()[:-1], "truncated"),
        ("A long line of UTF-16 text".encode("utf-16")[:-1], "truncated"),
        ("A first line.\r\nA café on the second.".encode("latin-1"), "line 2 has the byte 0xe9"),
        (b"One stray zero byte\nis not \0 UTF-16.", "NUL character on line 2"),
        (gzip.compress(b"text " * 100)[:-9], "truncated or damaged gzip"),
        (np.random.default_rng(0).bytes(5000), "not UTF-8 or UTF-16 text"),
        (np.arange(500, dtype="<i4").tobytes(), "not UTF-8 or UTF-16 text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, contents, complaint):
    path = tmp_path / "book.txt"
    path.write_bytes(contents)
    with pytest.raises(UserError, match=complaint) as error:
        read_text(path)
    assert str(path) in str(error.value)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "book.txt").write_text("text")
    with pytest.raises(UserError, match=r"does not exist. Did you mean 'book.txt'"):
        read_text(tmp_path / "bok.txt")
    with pytest.raises(UserError, match="is a folder"):
        read_text(tmp_path)
