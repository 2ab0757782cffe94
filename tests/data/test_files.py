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
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_marks_and_line_ends_give_one_text(tmp_path, text, mark):
    path = tmp_path / "book.txt"
    for line_end in ("\n", "\r\n", "\r", "\r\r\n"):
        path.write_bytes((mark + text.replace("\n", line_end)).encode())
        assert read_text(path) == text


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_is_refused_with_the_fix(tmp_path, text, encoding):
    (tmp_path / "book.txt").write_text(text, encoding)
    with pytest.raises(UserError, match=r"line 1.*UTF-16.*save it as UTF-8"):
        read_text(tmp_path / "book.txt")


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
        (b"\xef\xbb\xbfone\n\xe9", "line 2 has the byte 0xe9"),
        ("A first line.\r\nA café on the second.".encode("latin-1"), "line 2 has the byte 0xe9"),
        (b"One stray zero byte\nis not \0 UTF-16.", "NUL character on line 2"),
        (gzip.compress(b"text " * 100)[:-9], "truncated or damaged gzip"),
        (np.random.default_rng(0).bytes(5000), "is not UTF-8"),
        (np.arange(500, dtype="<i4").tobytes(), "is not UTF-8"),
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
