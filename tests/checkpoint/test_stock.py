import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import meshipu
from meshipu import checkpoint
from tests.checkpoint import stock_program
from tests.estimator.toy import weights


def run_stock(*arguments):
    command = [sys.executable, stock_program.__file__, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def model(mesh, features, labels):
    loss, optimizer = stock_program.loss_and_optimizer(mesh, features, labels)
    return meshipu.ModelOutput(loss, optimizer=optimizer)


def test_a_checkpoint_goes_from_stock_to_meshipu_and_back(tmp_path):
    shared, stock_only = tmp_path / "shared", tmp_path / "stock"
    [[_, stock_loss]] = run_stock(shared, 4)
    shutil.copytree(shared, stock_only)
    # Four does not divide the hidden size, 6, so one slice is empty.
    ours = meshipu.Estimator(model, "a:4,b:2", "hidden:a,batch:b", shared)
    assert ours.evaluate(stock_program.input_fn, 1)["loss"] == pytest.approx(stock_loss, rel=1e-6)
    our_loss = ours.train(stock_program.input_fn, steps=3).evaluate(stock_program.input_fn, 1)[
        "loss"
    ]
    assert our_loss < 0.99 * stock_loss

    [[found_loss, _], _] = run_stock(shared, 2, stock_only, 5)
    assert found_loss == pytest.approx(our_loss, rel=1e-6)
    # Nine steps either way, which agree only if the optimizer's slots crossed over both times.
    mixed, expected = weights(shared), weights(stock_only)
    assert mixed.keys() == expected.keys() >= {"second/kernel_slot_vr", "first/bias_slot_m"}
    for name, value in expected.items():
        np.testing.assert_allclose(mixed[name], value, rtol=1e-4, atol=1e-6, err_msg=name)
    assert [verdict.problem for verdict in checkpoint.verify(shared)] == [None] * 4
