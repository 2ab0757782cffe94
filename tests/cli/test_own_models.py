"""--model=FILE.py:FUNCTION, with the example that the manual gives."""

import re
from pathlib import Path

import numpy as np
import pytest

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
BARE = """
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

def model(mesh, features, labels):
    batch = mtf.Dimension("batch", features.shape[0])
    x, y = (mtf.import_tf_tensor(mesh, t, [batch]) for t in (features, labels))
    slope = mtf.get_variable(mesh, "slope", [], initializer=tf.ones_initializer())
    return mtf.reduce_mean(mtf.square(slope * x - y))
"""


def test_the_manuals_model_trains_and_is_found_again_after_a_move(cli, refusal):
    Path("line.py").write_text(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[1])
    trained = cli("train", "--model=line.py:model", "--mesh_shape=all:2", "--layout=batch:all").json
    assert trained["loss"] < 1e-4

    Path("moved").mkdir()
    Path("line.py").rename("moved/line.py")
    assert "--model=FILE.py:model" in refusal("eval", "--model_dir=runs/line_model")
    evaluated = cli("eval", "--model_dir=runs/line_model", "--model=moved/line.py:model").json
    assert evaluated == pytest.approx(trained, abs=1e-8)


def test_a_bare_function_takes_its_data_from_the_flag(cli, refusal):
    Path("bare.py").write_text(BARE)
    x = np.linspace(-1, 1, 200, dtype=np.float32)
    np.savez("line.npz", x=x, y=1.5 * x)
    flags = ["train", "--model=bare.py:model", "--train_steps=100", "--seed=0"]
    assert "brings no data" in refusal(*flags)
    assert "no parameter 'precision'" in refusal(*flags, "--precision=bfloat16")
    assert cli(*flags, "--data=line.npz").json["loss"] < 1e-3

    np.savez("line.npz", x=x, y=2.5 * x)
    assert "line.npz have changed" in refusal(*flags, "--train_steps=200")


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def modle(mesh): pass", "no function 'model'. Did you mean 'modle'"),
        ("\ndef model(:", "net.py, line 2"),
        ("import not_installed", "net.py, line 1: ModuleNotFoundError"),
        ("def model(mesh, features):\n    return feature", "net.py, line 2: NameError"),
        (
            "import meshipu\n@meshipu.recipe(data=lambda *_: [1])\ndef model(mesh): pass",
            "neither meshipu.data.Examples",
        ),
        ("import meshipu\nmeshipu.recipe(data='data.npz')", "`data` is 'data.npz'"),
        ("import meshipu\nmeshipu.recipe(train_steps=0)", "train_steps is 0"),
        (
            "import meshipu\n@meshipu.recipe(params={'batch_size': 3})\ndef model(mesh): pass",
            "--batch_size sets params['batch_size']",
        ),
    ],
)
def test_a_mistake_in_the_file_is_located(refusal, source, complaint):
    Path("net.py").write_text(source)
    np.savez("data.npz", x=np.ones((9, 2)))
    assert complaint in refusal("train", "--model=net.py:model", "--data=data.npz")


OWN_SCALE = """
import meshipu
from meshipu import mtf

def model(mesh, features, params):
    x = mtf.import_tf_tensor(mesh, features, [mtf.Dimension("batch", params["batch_size"])])
    optimizer = meshipu.LossScaleOptimizer(mtf.optimize.SgdOptimizer(0.1), 8)
    return meshipu.ModelOutput(mtf.square(x * mtf.get_variable(mesh, "w", [])), optimizer=optimizer)
"""


def test_check_gives_the_batch_size_and_a_second_loss_scale_is_refused(cli, refusal):
    Path("own.py").write_text(OWN_SCALE)
    np.savez("data.npz", x=np.linspace(-1, 1, 20, dtype=np.float32))
    flags = ["--model=own.py:model", "--data=data.npz", "--batch_size=6", "--seed=0"]
    checked = cli("check", *flags, "--steps=1", "--json", "--save_every=2", "--log_every=3")
    assert checked.json["ok"]
    assert "ignores --log_every, --save_every." in checked.err
    for scale in ("none", "128"):
        assert "drop --loss_scale" in refusal("train", *flags, f"--loss_scale={scale}")
