"""`version_1` holds two steps of the toy model on a 2x2 mesh. It must never be rewritten."""

import json
import shutil
from pathlib import Path

import pytest

from meshipu import checkpoint
from meshipu.checkpoint import Record, Variable
from tests.estimator import toy

FIXTURE = Path(__file__).parent / "version_1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def edit_record(folder, **changes):
    file = folder / "model.ckpt-2.meshipu.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def test_version_1_is_read():
    contents = checkpoint.inspect(FIXTURE)
    assert contents.step == 2
    assert contents.variables == [
        Variable("global_step", "int64", [], None),
        Variable("w1", "float32", [5, 6], ["inputs", "hidden"]),
        Variable("w2", "float32", [6, 3], ["hidden", "classes"]),
    ]
    assert contents.record == Record(
        step=2,
        seed=7,
        data_position=2,
        model="model",
        settings={"rate": 0.3},
        mesh_shape="rows:2,cols:2",
        layout="batch:rows,hidden:cols",
        batch_size=8,
        features={"dtype": "float32", "shape": [5]},
        dimensions={"w1": ["inputs", "hidden"], "w2": ["hidden", "classes"]},
    )


def test_version_1_resumes_on_another_mesh(folder):
    toy.estimator(folder, "x:4", "hidden:x").train(toy.train_input, max_steps=5)
    toy.assert_trained(folder, 5)
    record = checkpoint.read_record(folder)
    assert (record.seed, record.settings, record.mesh_shape) == (7, {"rate": 0.3}, "x:4")


def test_a_later_version_is_refused_and_is_not_damage(folder):
    edit_record(folder, version=2)
    with pytest.raises(checkpoint.CheckpointError, match=r"version 2.*Upgrade"):
        toy.estimator(folder).train(toy.train_input, steps=1)
    assert not (folder / "damaged").exists()


def test_unknown_keys_are_skipped_and_wrong_types_are_damage(folder):
    edit_record(folder, added_later=1)
    assert checkpoint.read_record(folder).seed == 7
    edit_record(folder, seed="seven")
    assert "its seed is 'seven'" in checkpoint.verify(folder)[0].problem
