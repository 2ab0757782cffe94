import subprocess
import sys

import pytest
import tensorflow as tf

from meshipu.compat import imports

imports.mend_imports()


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


@pytest.mark.parametrize("patch", imports.PATCHES, ids=lambda patch: patch.name)
def test_each_patched_name_can_be_imported(patch):
    module, _, name = patch.name.rpartition(".")
    namespace = {}
    exec(f"from {module} import {name}", namespace)
    assert namespace[name] is not None
    patch.add()
    assert getattr(sys.modules[module], name) is namespace[name]


def test_both_apis_have_the_real_estimator():
    assert tf.estimator.Estimator.__module__.startswith("tensorflow_estimator.")
    assert issubclass(tf.compat.v1.estimator.tpu.TPUEstimator, tf.compat.v1.estimator.Estimator)


def test_a_removed_feature_says_so():
    with pytest.raises(
        NotImplementedError, match="no longer has Estimator's distribute coordinator"
    ):
        tf.estimator.RunConfig(train_distribute=tf.distribute.OneDeviceStrategy("cpu:0"))


@pytest.mark.parametrize("version", ["2.15.1", "2.23.0-rc0", "3.0.0"])
def test_an_unsupported_tensorflow_gets_one_clear_error(version):
    with pytest.raises(ImportError, match=f"but {version} is installed. Run: pip install"):
        imports.check_version(version)


def test_a_bare_import_changes_nothing():
    code = (
        "import os, sys; before = dict(os.environ); import meshipu\n"
        "print('tensorflow' in sys.modules, before == dict(os.environ))"
    )
    assert run_python(code).stdout.split() == ["False", "True"]


def test_only_the_users_own_deprecated_calls_warn():
    result = run_python(
        "from meshipu import mtf\n"
        "import tensorflow as tf\n"
        "tf.compat.v1.estimator.tpu.RunConfig(); tf.estimator.StopAtStepHook(1)\n"
        "tf.test.is_gpu_available(); print(tf.executing_eagerly())"
    )
    warned = [line for line in result.stderr.splitlines() if "is deprecated and" in line]
    assert len(warned) == 1
    assert "is_gpu_available" in warned[0]
    assert result.stdout.strip() == "True"
