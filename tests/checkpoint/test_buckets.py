"""The store's guarantees where there are no locks, no appends and no real folders."""

import os
import tempfile
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf

from meshipu import checkpoint, paths
from meshipu.checkpoint import CheckpointError, NonFiniteError, Record, claims
from meshipu.checkpoint.reading import hold
from meshipu.checkpoint.store import Store
from tests.buckets import gfile, names, new_bucket, read, snapshot, write
from tests.checkpoint.test_store import save, steps_in, writer

pytestmark = pytest.mark.timeout(60)

TOKEN = "0123456789abcdef" * 2


@pytest.fixture
def run():
    return f"{new_bucket()}/run"


@pytest.fixture(autouse=True)
def signs(tmp_path, monkeypatch):
    """Where claims keep their local files."""
    (folder := tmp_path / "signs").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def on_another_host(signs):
    """Makes the claims so far look like those of another machine."""
    for sign in signs.iterdir():
        sign.unlink()


def stored(folder):
    return tf.train.load_variable(folder, "w")[0, 0]


def unavailable(*arguments, **keywords):
    raise tf.errors.UnavailableError(None, None, "The service is down.")


def test_a_bucket_gets_the_files_that_a_local_folder_gets(run, tmp_path, signs):
    save(f"{run}2", 7)  # Its name starts alike.
    for folder in (f"{run}/", tmp_path / "run"):
        save(folder, 1, 2, 10, keep=2)
        save(folder, 11, keep=2)
    local = {file.name: file.read_bytes() for file in (tmp_path / "run").iterdir()}
    del local["trainer.lock"]
    assert steps_in(run) == [10, 11]
    assert checkpoint.find(f"{run}/model.ckpt-10") == f"{run}/model.ckpt-10"
    assert checkpoint.inspect(run).bytes == checkpoint.inspect(tmp_path / "run").bytes
    assert snapshot(run) == local
    assert not list(signs.iterdir())


def test_a_kill_at_any_point_of_a_save_leaves_a_clean_folder_to_resume(run, monkeypatch):
    """A bucket renames by copying and deleting, so that is two points."""
    moments, remove, close = [], gfile.remove, gfile.GFile.close

    def removing(path):
        moments.append(snapshot(run))
        remove(path)

    def renaming(source, target, overwrite):
        moments.append(snapshot(run))
        gfile.copy(source, target, overwrite)
        removing(source)

    def closing_file(file):
        close(file)
        if "w" in file.mode:
            moments.append(snapshot(run))

    save(run, 1, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(gfile, "remove", removing)
        patch.setattr(gfile, "rename", renaming)
        patch.setattr(gfile.GFile, "close", closing_file)
        save(run, 2, keep=1)
    monkeypatch.setattr(claims, "LAPSE_SECONDS", 0)
    resumed = []
    for files in moments:
        copy = new_bucket()
        for name, content in files.items():
            write(f"{copy}/{name}", content)
        Store(copy).close()
        resumed.append(stored(copy))
        left = set(names(copy)) - set(names(copy, "*.reader.*"))
        assert len(left) == 3 * len(steps_in(copy)) + 1
    assert resumed == sorted(resumed)
    assert set(resumed) == {1, 2}


def test_a_second_trainer_on_this_host_is_refused_at_once(run):
    with closing(Store(run)) as first:
        with pytest.raises(CheckpointError, match=rf"Another trainer \(process {os.getpid()}"):
            Store(run)
        first.save(Record(1), writer(1))
    save(run, 2)
    assert steps_in(run) == [1, 2]


def test_a_trainer_on_another_host_is_known_by_its_pulse(run, signs, monkeypatch):
    monkeypatch.setattr(claims, "PULSE_SECONDS", 0.02)
    with closing(Store(run)) as first:
        on_another_host(signs)
        with pytest.raises(CheckpointError, match="Another trainer"):
            Store(run)
        first.save(Record(1), writer(1))


def test_of_trainers_that_start_together_at_most_one_gets_in(run):
    start, stores = threading.Barrier(4), []

    def enter():
        start.wait()
        try:
            stores.append(Store(run))
        except CheckpointError as error:
            stores.append(error)

    threads = [threading.Thread(target=enter) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum("Another trainer" in str(each) for each in stores) >= 3


def test_the_claim_of_a_trainer_that_was_killed_here_is_taken_at_once(run, signs, caplog):
    write(f"{run}/trainer.lock.{TOKEN}", b"process 1 on here")
    (signs / f"meshipu-claim.{TOKEN}").touch()
    save(run, 1)
    assert not names(run, "trainer.lock*")
    assert "Waiting" not in caplog.text


def test_the_claim_of_a_trainer_that_was_killed_elsewhere_lapses(run, monkeypatch, caplog):
    monkeypatch.setattr(claims, "PULSE_SECONDS", 0.02)
    monkeypatch.setattr(claims, "LAPSE_SECONDS", 0.2)
    write(f"{run}/trainer.lock.{TOKEN}", b"process 1 on there")
    write(f"{run}/trainer.lock.{TOKEN}.pulse", b"7")
    save(run, 1)
    assert not names(run, f"*{TOKEN}*")
    assert "(process 1 on there) has claimed" in caplog.text


@pytest.mark.parametrize("moment", ["before a save", "during a save", "during a second save"])
def test_a_frozen_trainer_that_was_taken_for_dead_harms_nothing(moment, run, signs, monkeypatch):
    monkeypatch.setattr(claims, "LAPSE_SECONDS", 0)

    def take_over(prefix=None):
        on_another_host(signs)
        save(run, 5, keep=1)
        left.update(snapshot(run))

    left = {}
    save(run, 0)
    with closing(Store(run, keep=2)) as frozen:
        frozen.save(Record(1), writer(1))
        if moment == "before a save":
            take_over()
        if moment == "during a second save":  # The state file names a step that is set aside.
            write(f"{run}/checkpoint", b'model_checkpoint_path: "model.ckpt-0"')
        with pytest.raises(CheckpointError, match="lost its claim"):
            frozen.save(Record(1 if "second" in moment else 2), take_over, changed=True)
    assert snapshot(run) == left
    assert stored(run) == 5


def test_a_trainer_learns_of_a_lost_claim_between_saves(run, monkeypatch):
    monkeypatch.setattr(claims, "PULSE_SECONDS", 0.01)
    with closing(Store(run)) as store:
        store.lock.confirm(ask=False)
        gfile.remove(f"{run}/{names(run, 'trainer.lock.*')[0]}")
        with pytest.raises(CheckpointError, match="lost its claim"):
            while True:
                store.lock.confirm(ask=False)
                time.sleep(0.01)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_checkpoint_that_is_being_read_is_dropped_later(elsewhere, run, signs):
    save(run, 1, keep=1)
    with hold(run):
        if elsewhere:
            on_another_host(signs)
        save(run, 2, keep=1)
        assert steps_in(run) == [1, 2]
    with closing(Store(run, keep=1)) as store:
        store.save(Record(3), writer(3))
    assert 1 not in steps_in(run)


def test_a_killed_reader_does_not_keep_its_checkpoint_for_ever(run, monkeypatch):
    with closing(Store(run, keep=1)) as store:
        store.save(Record(1), writer(1))
        write(f"{run}/model.ckpt-1.meshipu.reader.{TOKEN}", b"")
        store.save(Record(2), writer(2))
        assert steps_in(run) == [1, 2]
        monkeypatch.setattr(claims, "LAPSE_SECONDS", 0)
        store.save(Record(3), writer(3))
    assert names(run, "*.index") == ["model.ckpt-3.index"]
    assert not names(run, "model.ckpt-1*")


def test_a_reader_that_may_not_write_turns_to_the_next_checkpoint(run, monkeypatch):
    reader, write_file = tf.compat.v1.train.NewCheckpointReader, gfile.GFile.write

    def refusing(file, contents):
        if ".reader." in file.name:
            raise tf.errors.PermissionDeniedError(None, None, "Read only.")
        write_file(file, contents)

    def overtaken(prefix):
        monkeypatch.setattr(tf.compat.v1.train, "NewCheckpointReader", reader)
        store.save(Record(2), writer(2))
        return reader(prefix)

    monkeypatch.setattr(gfile.GFile, "write", refusing)
    with closing(Store(run, keep=1)) as store:
        store.save(Record(1), writer(1))
        monkeypatch.setattr(tf.compat.v1.train, "NewCheckpointReader", overtaken)
        assert [verdict.step for verdict in checkpoint.verify(run)] == [2]


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001", "meshipu.json"])
def test_damage_is_named_and_set_aside(suffix, run):
    save(run, 1)
    for place in ("model.ckpt-2", "model.ckpt-2.2"):
        save(run, 2)
        content = bytearray(read(path := f"{run}/model.ckpt-2.{suffix}"))
        content[20] ^= 0xFF
        write(path, bytes(content))
        before = {name: value for name, value in snapshot(run).items() if "ckpt-2" in name}
        assert path in checkpoint.verify(run)[1].problem
        Store(run).close()
        assert stored(run) == 1
        assert snapshot(f"{run}/damaged/{place}") == before


@pytest.mark.parametrize("lasting", [False, True])
def test_a_failed_request_is_not_taken_for_damage(lasting, run, monkeypatch):
    save(run, 1)
    writer(2)(f"{run}/model.ckpt-2")
    before, reader = snapshot(run), tf.compat.v1.train.NewCheckpointReader

    def failing(prefix):
        patch.setattr(tf.compat.v1.train, "NewCheckpointReader", reader)
        if lasting:
            patch.setattr(gfile.GFile, "read", unavailable)
        unavailable()

    with monkeypatch.context() as patch:
        patch.setattr(tf.compat.v1.train, "NewCheckpointReader", failing)
        if lasting:
            with pytest.raises(CheckpointError, match=r"Cannot read.*The service is down"):
                Store(run)
            patch.undo()
            assert snapshot(run) == before
        Store(run).close()
    assert stored(run) == 2


@pytest.mark.parametrize("lasting", [False, True])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(lasting, run, monkeypatch):
    def listdir(path):
        raise tf.errors.NotFoundError(None, None, "Could not find directory")

    save(run, 1)
    monkeypatch.setattr(gfile, "listdir", listdir)
    if lasting:
        monkeypatch.setattr(gfile, "stat", unavailable)
    with pytest.raises(CheckpointError, match="service is down" if lasting else "request failed"):
        checkpoint.latest(run)


def test_a_state_file_that_cannot_be_fetched_is_not_taken_for_damaged(run, monkeypatch):
    def read_file(file, *arguments):
        return unavailable() if file.name.endswith("/checkpoint") else stock(file, *arguments)

    save(run, 1, 2)
    before, stock, every_file = snapshot(run), gfile.GFile.read, gfile.GFile.__base__
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="service is down"):
        patch.setattr(every_file, "read", read_file)
        Store(run)
    assert snapshot(run) == before


def test_a_file_system_with_real_folders_works_too(tmp_path):
    (tmp_path / "a/b/empty").mkdir(parents=True)
    (tmp_path / "a/b/file").write_bytes(b"text")
    url = paths.Url(f"file://{tmp_path}/a")
    assert [file.read_bytes() for file in url.glob("*/f*")] == [b"text"]
    paths.remove(url)
    assert not (tmp_path / "a").exists()


def test_a_save_that_the_bucket_refuses_leaves_it_as_it_was(run):
    def cut_off(prefix):
        writer(9)(prefix)
        unavailable()

    save(run, 1, keep=1)
    before = snapshot(run)
    for step in (2, 1):
        with closing(Store(run)) as store, pytest.raises(CheckpointError, match="service is down"):
            store.save(Record(step), cut_off, changed=True)
        assert snapshot(run) == before
        assert not names(run, "damaged")


def test_a_step_that_is_saved_again_is_read_again(run):
    with closing(Store(run)) as store:
        store.save(Record(1), writer(1, bias=np.float32(0)))
        with pytest.raises(NonFiniteError):
            store.save(Record(1), writer(1, bias=np.float32("nan")), changed=True)
        store.save(Record(1), writer(4, bias=np.float32(0)), changed=True)
    assert stored(run) == 4


def test_a_checkpoint_is_kept_for_each_span_of_hours_without_file_times(run, monkeypatch):
    with closing(Store(run, keep=1, keep_every_hours=1)) as store:
        start = time.time()
        for step in range(6):
            monkeypatch.setattr(time, "time", lambda step=step: start + step * 40 * 60)
            store.save(Record(step), writer(step))
    assert steps_in(run) == [1, 3, 5]


def test_a_file_url_shares_the_lock_of_its_folder(tmp_path):
    save(f"file://{tmp_path}/run", 1)
    with closing(Store(tmp_path / "run")), pytest.raises(CheckpointError, match="Another trainer"):
        Store(f"file://{tmp_path}/run")
    assert checkpoint.latest(f"file://{tmp_path}/run") == str(tmp_path / "run/model.ckpt-1")


@pytest.mark.parametrize(
    ("url", "message"),
    [("nosuch://a/b", "no file system.*ram://"), ("ram://", "no folder"), ("ram://a*", "wildcard")],
)
def test_an_unusable_url_is_refused(url, message):
    for use in (Store, checkpoint.latest, checkpoint.verify):
        with pytest.raises(CheckpointError, match=message):
            use(url)


def test_a_wrong_name_is_answered_with_what_is_near(run):
    save(run, 1)
    with pytest.raises(CheckpointError, match=f"Did you mean '{run}'"):
        checkpoint.find(run.removesuffix("/run"))
    with pytest.raises(CheckpointError, match=r"holds model\.ckpt-1"):
        checkpoint.find(f"{run}/model.ckpt")
