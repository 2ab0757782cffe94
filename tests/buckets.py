"""TensorFlow's file system in memory stands for a bucket. These use `tf.io.gfile` alone."""

import uuid

import tensorflow as tf

gfile = tf.io.gfile


def new_bucket():
    return f"ram://{uuid.uuid4().hex}"


def read(path):
    with gfile.GFile(path, "rb") as file:
        return file.read()


def write(path, contents):
    with gfile.GFile(path, "wb") as file:
        file.write(contents)


def names(folder, pattern="*"):
    return sorted(path.rpartition("/")[2] for path in gfile.glob(f"{folder}/{pattern}"))


def snapshot(folder):
    """The files in a folder, without its subfolders."""
    paths = {name: f"{folder}/{name}" for name in names(folder)}
    return {name: read(path) for name, path in paths.items() if not gfile.isdir(path)}


def download(folder, target):
    target.mkdir()
    for name in names(folder):
        if gfile.isdir(path := f"{folder}/{name}"):
            download(path, target / name)
        else:
            (target / name).write_bytes(read(path))
    return target
