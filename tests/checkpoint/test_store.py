"""The folder's guarantees, with a plain TensorFlow writer and no model."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf

from meshipu import checkpoint
from meshipu.checkpoint import CheckpointError, NonFiniteError, Record
from meshipu.checkpoint.store import Store


def writer(step, **more):
    tensors = {"global_step": np.int64(step), "w": np.full((20, 30), step, np.float32), **more}

    def write(prefix):
        names, values = list(tensors), list(tensors.values())
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
        )

    return write


def save(folder, *steps, keep=5, **more):
    with closing(Store(folder, keep)) as store:
        for step in steps:
            store.save(Record(step, dimensions={"w": ["a", "b"]}), writer(step, **more))


def snapshot(folder):
    files = (file for file in folder.iterdir() if file.is_file() and file.name != "trainer.lock")
    return {file.name: file.read_bytes() for file in files}


def steps_in(folder):
    return [verdict.step for verdict in checkpoint.verify(folder)]


def test_stock_tensorflow_reads_the_folder_after_it_has_moved(tmp_path):
    save(tmp_path / "a", 9, 10)
    folder = (tmp_path / "a").rename(tmp_path / "modèle b")
    assert tf.train.latest_checkpoint(str(folder)) == str(folder / "model.ckpt-10")
    assert tf.train.load_variable(str(folder), "w")[0, 0] == 10


def test_only_listed_checkpoints_are_dropped(tmp_path):
    save(tmp_path, 1, 2, 3, keep=2)
    save(tmp_path, 4, keep=2)
    assert steps_in(tmp_path) == [3, 4]
    assert not list(tmp_path.glob("model.ckpt-[12]*"))
    (tmp_path / "checkpoint").unlink()
    save(tmp_path, 5, 6, keep=2)
    assert steps_in(tmp_path) == [3, 5, 6]


def test_one_checkpoint_is_kept_for_each_span_of_hours(tmp_path):
    with closing(Store(tmp_path, keep=1, keep_every_hours=1)) as store:
        for step in range(6):
            store.save(Record(step), writer(step))
            index = tmp_path / f"model.ckpt-{step}.index"
            os.utime(index, (0, index.stat().st_mtime + step * 40 * 60))
    assert steps_in(tmp_path) == [2, 4, 5]


def test_a_kill_at_any_point_of_a_save_leaves_a_clean_folder_to_resume(tmp_path, monkeypatch):
    """Copies the folder before each change to it, which is what a kill would leave."""
    folder, moments = tmp_path / "run", []
    save(folder, 1, keep=1)

    def watch(name):
        real = getattr(os, name)

        def watched(*arguments, **keywords):
            moments.append(snapshot(folder))
            return real(*arguments, **keywords)

        monkeypatch.setattr(os, name, watched)

    for name in ("fsync", "unlink", "replace", "utime"):
        watch(name)
    save(folder, 2, keep=1)
    monkeypatch.undo()

    resumed = []
    for number, files in enumerate(moments):
        copy = tmp_path / str(number)
        (copy / "model.ckpt-2_temp").mkdir(parents=True)
        for name, content in files.items():
            (copy / name).write_bytes(content)
        Store(copy).close()
        resumed.append(tf.train.load_variable(str(copy), "w")[0, 0])
        whole = [file for step in steps_in(copy) for file in copy.glob(f"model.ckpt-{step}.*")]
        assert len(whole) == 3 * len(steps_in(copy))
        assert len(list(copy.iterdir())) == len(whole) + 2
    assert resumed == sorted(resumed)
    assert set(resumed) == {1, 2}


@pytest.mark.parametrize(
    ("suffix", "harm"),
    [
        (suffix, harm)
        for suffix in ("index", "data-00000-of-00001", "meshipu.json")
        for harm in ("truncate", "empty", "flip", "delete")
        if (suffix, harm) != ("meshipu.json", "delete")  # That makes a stock checkpoint.
    ],
)
def test_damage_is_named_set_aside_and_passed_over(suffix, harm, tmp_path, caplog):
    save(tmp_path, 1, 2)
    file = tmp_path / f"model.ckpt-2.{suffix}"
    content = bytearray(file.read_bytes())
    content[20] ^= 0xFF if harm == "flip" else 0
    file.write_bytes(content[: {"truncate": len(content) // 2, "empty": 0}.get(harm)])
    if harm == "delete":
        file.unlink()
    before = snapshot(tmp_path)

    good, bad = checkpoint.verify(tmp_path)
    assert good.problem is None
    assert f"model.ckpt-2.{suffix[:4]}" in bad.problem
    assert checkpoint.find(tmp_path) == good.path
    assert bad.problem in caplog.text
    assert snapshot(tmp_path) == before

    Store(tmp_path).close()
    assert tf.train.latest_checkpoint(str(tmp_path)) == good.path
    aside = snapshot(tmp_path / "damaged/model.ckpt-2")
    assert aside == {name: value for name, value in before.items() if "ckpt-2" in name}


def test_no_flipped_byte_of_an_index_passes_for_other_contents(tmp_path):
    save(tmp_path, 1)
    index, expected = tmp_path / "model.ckpt-1.index", checkpoint.inspect(tmp_path).variables
    whole = index.read_bytes()
    caught = 0
    for position in range(len(whole)):
        index.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        if checkpoint.verify(tmp_path)[0].problem:
            caught += 1
        else:  # Padding.
            assert len(tf.train.list_variables(str(tmp_path))) == len(expected)
    assert caught > len(whole) / 2


def test_damage_at_the_same_step_twice_keeps_both(tmp_path):
    save(tmp_path, 1)
    for _ in range(2):
        save(tmp_path, 2)
        (tmp_path / "model.ckpt-2.index").unlink()
    Store(tmp_path).close()
    assert sorted(os.listdir(tmp_path / "damaged")) == ["model.ckpt-2", "model.ckpt-2.2"]


@pytest.mark.parametrize(
    "state", [None, "", "\x00\x01 nonsense", 'model_checkpoint_path: "gone-7"']
)
def test_a_lost_state_file_is_rebuilt(state, tmp_path, caplog):
    save(tmp_path, 9, 10)
    file = tmp_path / "checkpoint"
    file.unlink() if state is None else file.write_text(state)
    Store(tmp_path).close()
    assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / "model.ckpt-10")
    assert "state file" in caplog.text


@pytest.mark.parametrize(
    ("lost", "message"), [("*.index", "Every checkpoint"), ("model.*", "files are gone")]
)
def test_with_nothing_intact_training_does_not_start_over(lost, message, tmp_path):
    save(tmp_path, 1, 2)
    for file in tmp_path.glob(lost):
        file.unlink()
    before = snapshot(tmp_path)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=message):
            Store(tmp_path)
    assert snapshot(tmp_path) == before


def test_other_files_are_left_alone(tmp_path):
    for name in ("words.index", "notes.meta", "part-1.incomplete", "run-3_temp", "data.tmp"):
        (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    save(tmp_path, 1, 2, keep=1)
    assert before.items() <= snapshot(tmp_path).items()


def test_a_write_that_the_disk_refuses_leaves_the_folder_as_it_was(tmp_path):
    save(tmp_path, 1, keep=1)
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"step 2.*File too large.*Earlier checkpoints"):
            save(tmp_path, 2, keep=1, big=np.zeros(1 << 21, np.float32))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert snapshot(tmp_path) == before


def test_a_disk_that_fills_after_the_tensors_are_written(tmp_path):
    def write(prefix):
        writer(2)(prefix)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(tmp_path, 1)
    before = snapshot(tmp_path)
    with closing(Store(tmp_path)) as store, pytest.raises(CheckpointError, match="No space left"):
        store.save(Record(2), write)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [("file/run", "Cannot write"), ("file", "Cannot write"), ("run[1]", "wildcard")],
)
def test_an_unusable_folder_is_refused(name, message, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(CheckpointError, match=message):
        Store(tmp_path / name)


def test_only_newly_non_finite_variables_are_refused(tmp_path):
    mask, bad = np.float32([0, -np.inf]), np.array([np.nan], tf.bfloat16.as_numpy_dtype)
    save(tmp_path, 1, 2, mask=mask)
    with pytest.raises(NonFiniteError, match="'bias' became"):
        save(tmp_path, 3, mask=mask, bias=bad)
    assert [verdict.non_finite for verdict in checkpoint.verify(tmp_path)] == [("mask",)] * 2


def test_a_saved_iterator_is_not_mistaken_for_damage(tmp_path):
    iterator = iter(tf.data.Dataset.range(3))
    tf.train.Checkpoint(iterator=iterator).save(str(tmp_path / "ckpt"))
    assert "variant" in {variable.dtype for variable in checkpoint.inspect(tmp_path).variables}


def test_the_lock_holds_across_processes_and_dies_with_its_owner(tmp_path):
    hold = "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.flock(f, 2); print(); input()"
    command = [sys.executable, "-u", "-c", hold, tmp_path / "trainer.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        with pytest.raises(CheckpointError, match="Another trainer"):
            Store(tmp_path)
        owner.kill()
    with closing(Store(tmp_path)), pytest.raises(CheckpointError, match=f"process {os.getpid()}"):
        Store(tmp_path)


def test_a_checkpoint_is_found_by_any_of_its_names(tmp_path):
    save(tmp_path, 1, 2)
    for name in ("model.ckpt-1", "model.ckpt-1.index", "model.ckpt-1.data-00000-of-00001"):
        assert checkpoint.find(tmp_path / name) == str(tmp_path / "model.ckpt-1")
    with pytest.raises(CheckpointError, match=r"holds model\.ckpt-1, model\.ckpt-2"):
        checkpoint.find(tmp_path / "model.ckpt-3")
    shutil.rmtree(tmp_path)
    assert checkpoint.latest(tmp_path) is None


def test_checkpoints_of_other_names_are_neither_resumed_from_nor_deleted(tmp_path):
    writer(7)(str(tmp_path / "pretrained.ckpt"))
    assert checkpoint.latest(tmp_path) is None
    save(tmp_path, 1, 2, keep=1)
    for name in ("model_best.ckpt-2", "backup.ckpt-20261225"):
        writer(2)(str(tmp_path / name))
    assert (
        checkpoint.find(tmp_path) == checkpoint.latest(tmp_path) == str(tmp_path / "model.ckpt-2")
    )
    save(tmp_path, 3, 4, keep=1)
    assert steps_in(tmp_path) == [None, 2, 4, 20261225]


def test_resuming_with_a_smaller_keep_deletes_no_more_than_it_adds(tmp_path):
    save(tmp_path, 1, 2, 3, 4, keep=50)
    save(tmp_path, 5, keep=1)
    assert steps_in(tmp_path) == [2, 3, 4, 5]


def test_a_file_that_only_has_the_state_files_name_is_set_aside(tmp_path):
    (tmp_path / "checkpoint").write_bytes(b"somebody's weights")
    save(tmp_path, 1)
    assert (tmp_path / "damaged/checkpoint/checkpoint").read_bytes() == b"somebody's weights"


def test_a_lost_record_is_made_up_for_by_the_one_before(tmp_path, caplog):
    with closing(Store(tmp_path)) as store:
        for step in (4, 10):
            store.save(Record(step, seed=7, data_position=step - 1), writer(step))
    (tmp_path / "model.ckpt-10.meshipu.json").unlink()
    assert checkpoint.read_record(tmp_path) == Record(10, seed=7, data_position=9)
    assert "model.ckpt-10.meshipu.json' is missing" in caplog.text
