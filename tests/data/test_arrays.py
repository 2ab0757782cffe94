import gzip
import struct

import numpy as np
import pytest

from meshipu import UserError
from meshipu.data import read_arrays

rng = np.random.default_rng(0)
X, X_TEST = (rng.integers(0, 256, (count, 5, 3), dtype=np.uint8) for count in (7, 4))
Y, Y_TEST = (rng.integers(0, 10, count, dtype=np.uint8) for count in (7, 4))
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(array, code=0x08):
    return (
        bytes([0, 0, code, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def write_folder(folder, pack=bytes, suffix="", dash="-"):
    for prefix, x, y in (("train", X, Y), ("t10k", X_TEST, Y_TEST)):
        (folder / f"{prefix}-images{dash}idx3-ubyte{suffix}").write_bytes(pack(idx(x)))
        (folder / f"{prefix}-labels{dash}idx1-ubyte{suffix}").write_bytes(pack(idx(y)))


def assert_holds(examples, x, y):
    np.testing.assert_array_equal(examples.features, x)
    np.testing.assert_array_equal(examples.labels, y)


@pytest.mark.parametrize(
    ("pack", "suffix", "dash"),
    [(bytes, "", "-"), (gzip.compress, ".gz", "-"), (bytes, ".gz", "-"), (gzip.compress, "", ".")],
)
def test_a_folder_of_idx_files_gives_both_parts(tmp_path, pack, suffix, dash):
    write_folder(tmp_path, pack, suffix, dash)
    train, held_out = read_arrays(tmp_path)
    assert_holds(train, X, Y)
    assert_holds(held_out, X_TEST, Y_TEST)


def test_unpacked_twins_and_other_files_are_no_obstacle(tmp_path):
    write_folder(tmp_path)
    write_folder(tmp_path, gzip.compress, ".gz")
    (tmp_path / f"._{IMAGES}").write_bytes(b"resource fork")
    (tmp_path / "images.png").write_bytes(b"picture")
    assert_holds(read_arrays(tmp_path)[0], X, Y)


def test_one_idx_file_finds_its_own_labels(tmp_path):
    write_folder(tmp_path)
    assert_holds(read_arrays(tmp_path / "t10k-images-idx3-ubyte"), X_TEST, Y_TEST)


def test_idx_numbers_are_big_endian(tmp_path):
    values = rng.normal(size=(3, 2)).astype(">f4")
    (tmp_path / "points").write_bytes(idx(values, 0x0D))
    examples = read_arrays(tmp_path / "points")
    assert examples.features.dtype == np.float32
    assert_holds(examples, values, None)


@pytest.mark.parametrize(
    ("name", "contents", "complaint"),
    [
        (IMAGES, b"", "is empty"),
        (IMAGES, idx(X)[:-1], "is truncated"),
        (IMAGES, idx(X)[:9], "header is incomplete"),
        (IMAGES, idx(X) + b"x", "too long"),
        (IMAGES, gzip.compress(idx(X))[:-20], "truncated or damaged gzip"),
        (IMAGES, b"<html>Not found</html>", "neither an IDX file"),
        (IMAGES, idx(Y), "holds labels"),
        (IMAGES, idx(X[:, :4]), r"uint8\[4, 3\], but the held-out features"),
        (LABELS, idx(Y[:6]), "7 images, but .* 6 labels"),
        ("more-images-idx3-ubyte", idx(X), "several data sets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_idx_file_is_named(tmp_path, name, contents, complaint):
    write_folder(tmp_path)
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(UserError, match=complaint) as error:
        read_arrays(tmp_path)
    assert name in str(error.value)


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "val_images", "val_labels"),
        ("X", "Y", "X_test", "Y_test"),
    ],
)
def test_npz_arrays_go_by_their_usual_names(tmp_path, names):
    np.savez(tmp_path / "data.npz", **dict(zip(names, (X, Y, X_TEST, Y_TEST))))
    train, held_out = read_arrays(tmp_path / "data.npz")
    assert_holds(train, X, Y)
    assert_holds(held_out, X_TEST, Y_TEST)


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"pictures": X}, r"has the arrays \[pictures\]"),
        ({"x": X, "y": Y, "y_test": Y}, "has the arrays"),
        ({"x": X, "images": X}, "has both"),
        ({"x": X, "y": Y[:3]}, "7 and 3 rows"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": X, "y": Y, "x_test": X_TEST}, "held-out labels .* are missing"),
        ({"x": np.array([[1.0], [np.nan]])}, "NaN or an infinity in row 1"),
        ({"x": np.array(["a", "b"])}, "does not hold numbers"),
        ({"x": np.array([{}, {}])}, "Python objects"),
    ],
)
def test_a_bad_npz_file_is_named(tmp_path, arrays, complaint):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UserError, match=complaint) as error:
        read_arrays(tmp_path / "data.npz")
    assert "data.npz" in str(error.value)


def test_an_npz_file_cut_anywhere_is_named(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, x=X, y=Y)
    whole = path.read_bytes()
    for length in range(0, len(whole), 3):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"data\.npz"):
            read_arrays(path)
