import pytest

from meshipu import UserError
from meshipu.cli import flag_files


def expand(*words):
    return [argument.text for argument in flag_files.expand(words)]


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("--layout=batch:a,hidden:b", ["--layout=batch:a,hidden:b"]),
        ("  --layout = batch:a, hidden:b \t", ["--layout=batch:a, hidden:b"]),
        ("--layout batch:a", ["--layout=batch:a"]),
        ('--data="my # 1.txt"  # why', ["--data=my # 1.txt"]),
        ("--data=\u201cmy book.txt\u201d", ["--data=my book.txt"]),
        ("--data=C:\\books\\it's#1.txt", ["--data=C:\\books\\it's#1.txt"]),
        ("--seed=1 # why", ["--seed=1"]),
        ("--seed=1 \\", ["--seed=1"]),
        ("--seed -1 --verbose --model toy", ["--seed=-1", "--verbose", "--model=toy"]),
        ("--verbose  # why", ["--verbose"]),
        ("--layout=", ["--layout="]),
        ("--layout= # none", ["--layout="]),
        ("--layout=''", ["--layout="]),
        ("\u2013seed=1", ["--seed=1"]),
        ("// --seed=1", []),
    ],
)
def test_lines_are_read_as_people_write_them(tmp_path, line, flags):
    (tmp_path / "a.flags").write_text(f"# A comment.\n\n{line}\n", encoding="utf-8")
    assert expand(f"--flagfile={tmp_path}/a.flags") == flags


def test_files_saved_on_windows_are_read(tmp_path):
    (tmp_path / "a.flags").write_bytes("--seed=1\r\n--model=toy\r\n".encode("utf-8-sig"))
    assert expand("--flagfile", f"{tmp_path}/a.flags") == ["--seed=1", "--model=toy"]


def test_a_file_includes_its_neighbour_in_place(tmp_path):
    (tmp_path / "base.flags").write_text("--seed=2")
    (tmp_path / "a.flags").write_text("--seed=1\n--flagfile=base.flags\n--seed=3")
    assert expand(f"--flagfile={tmp_path}/a.flags", "--seed=4") == [f"--seed={n}" for n in "1234"]


@pytest.mark.parametrize("name", ["mnist", "mnist.flags", "flags/mnist.flags"])
def test_shipped_files_are_found_from_any_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert "--mesh_shape=replica:2,ipu:2" in expand(f"--flagfile={name}")


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        ("--seed=1\nmodel=toy", r"a\.flags, line 2: cannot read 'model=toy'"),
        ("--flagfile=a.flags", "includes itself"),
        ("--flagfile=mnsit", "Did you mean 'mnist'"),
    ],
)
def test_mistakes_are_named(tmp_path, contents, complaint):
    (tmp_path / "a.flags").write_text(contents)
    with pytest.raises(UserError, match=complaint):
        expand(f"--flagfile={tmp_path}/a.flags")
