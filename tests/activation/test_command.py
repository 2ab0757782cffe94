"""`meshipu run` stands where `python` would."""

import signal
import sys

import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu.cli.main import main
from tests.activation.commands import meshipu_run, python

SURROUNDINGS = """
import atexit, os, pickle, sys
import neighbour
from absl import app, flags

flags.DEFINE_integer("size", 1, "A flag.")
flags.DEFINE_bool("tf1", False, "A flag with the name of one of the command's.")

class Own:
    pass

def main(words):
    print(__name__, __file__, __package__, sys.argv, sys.path[0], words)
    print(flags.FLAGS.size, flags.FLAGS.tf1, type(pickle.loads(pickle.dumps(Own()))))
    atexit.register(print, "at exit")
    return 7

app.run(main)
"""


@pytest.mark.parametrize(
    "program",
    [
        ["folder/__main__.py"],
        pytest.param(["-m", "folder"], marks=pytest.mark.full),
        pytest.param(["folder"], marks=pytest.mark.full),
    ],
    ids=" ".join,
)
def test_a_program_sees_what_it_would_under_python(program, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/__main__.py").write_text(SURROUNDINGS)
    (tmp_path / ("" if "-m" in program else "folder") / "neighbour.py").touch()
    words = [*program, "--size", "3", "word", "--tf1", "--", "--help"]
    expected = python(*words, cwd=tmp_path, status=7)
    actual = meshipu_run(*words, cwd=tmp_path, status=7)
    assert (actual.stdout, actual.stderr) == (expected.stdout, "")


@pytest.mark.full
def test_an_interrupt_ends_the_program_as_under_python(tmp_path):
    (tmp_path / "script.py").write_text(
        "import tensorflow as tf\n"
        "(cpu,) = tf.config.list_physical_devices('CPU')\n"
        "halves = [tf.config.LogicalDeviceConfiguration()] * 2\n"
        "tf.config.set_logical_device_configuration(cpu, halves)\n"
        "tf.config.threading.set_inter_op_parallelism_threads(3)\n"
        "raise KeyboardInterrupt"
    )
    meshipu_run("script.py", cwd=tmp_path, status=-signal.SIGINT)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs some code as a script, in this process. Returns the status and the messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def run(code, *words):
        (tmp_path / "script.py").write_text(code)
        with meshipu.activate(tf1="--tf1" in words):
            status = main(["run", *(words or ["script.py"])])
        return status, capsys.readouterr().err

    return run


def test_an_error_gets_the_programs_own_traceback(run):
    status, report = run("import meshipu\nraise meshipu.UserError('mine')")
    assert status == 1
    assert report.count("File ") == 1
    assert 'script.py", line 2' in report
    assert report.endswith("UserError: mine\n")


def test_a_syntax_error_is_reported_as_by_python(run):
    status, report = run("x = (")
    assert status == 1
    assert "SyntaxError" in report
    assert "Traceback" not in report


@pytest.mark.parametrize(
    "words, message",
    [
        (["--tf1"], "Write: meshipu run"),
        (["-m"], "Write: meshipu run"),
        (["scrpt.py"], "Cannot read the script 'scrpt.py'. Did you mean 'script.py'?"),
        (["."], "no __main__.py"),
        (["python", "script.py"], "Leave out 'python'"),
        (["--tf2", "script.py"], "no flag --tf2. Did you mean '--tf1'?"),
        (["-m", "script.py"], "'script.py' is a file"),
        (["-m", "absent.module"], "no module 'absent'"),
    ],
)
def test_a_mistake_in_the_command_exits_2(run, words, message):
    status, report = run("", *words)
    assert status == 2
    assert message in report


@pytest.mark.parametrize(
    "code",
    [
        "import tensorflow as tf; tf.placeholder(tf.float32)",
        "import tensorflow as tf; tf.train.AdamOptimizer()",
        "import tensorflow as tf; tf.losses.get_total_loss",
        "import tensorflow as tf; tf.nn.dropout([1.0], keep_prob=0.5)",
        "import tensorflow as tf; tf.zeros([2]).shape[0].value",
        "import tensorflow as tf; tf.compat.v1.placeholder(tf.float32)",
        "import tensorflow.compat.v1 as tf; tf.Session().run(tf.ones([]))",
        "from tensorflow import gfile, logging",
        "from tensorflow.gfile import GFile",
        "import tensorflow.layers as layers; layers.dense",
    ],
)
def test_an_error_that_tf1_mends_suggests_it(run, code):
    status, report = run(code)
    assert status == 1
    assert report.endswith("Try: meshipu run --tf1 ...\n")
    assert run(code, "--tf1", "script.py")[0] == 0


@pytest.mark.parametrize(
    "code", ["import tensorflow as tf; tf.absent", "import os; os.placeholder", "import absent"]
)
def test_other_errors_do_not_suggest_tf1(run, code):
    status, report = run(code)
    assert status == 1
    assert "--tf1" not in report


@pytest.mark.parametrize("options", [(), ("--tf1",)])
@pytest.mark.parametrize(
    "code",
    [
        "import tensorflow as tf; tf.contrib.layers.conv2d",
        "import tensorflow as tf; tf.contrib.slim",
        "import tensorflow.compat.v1 as tf; tf.contrib",
        "from tensorflow.contrib import slim",
        "from tensorflow.contrib.tpu.python.tpu import tpu_estimator",
    ],
)
def test_contrib_gets_a_clear_message(run, code, options):
    status, report = run(code, *options, "script.py")
    assert status == 1
    assert "tf.contrib was removed" in report.splitlines()[-1]


def test_under_tf1_every_other_import_still_leads_where_it_did():
    program = {"__name__": "__main__"}
    with meshipu.activate(tf1=True):
        exec(
            "import tensorflow.compat.v1 as v1, tensorflow.compat.v2 as v2, tensorflow\n"
            "import tensorflow.python.ipu as ipu, tensorflow.python.framework.ops as ops\n"
            "from tensorflow.keras.layers import Dense\n"
            "from tensorflow.train import Saver\n"
            "from tensorflow import *\n"
            "assert not hasattr(tensorflow.contrib, 'tpu')\n"
            "assert tensorflow.keras.layers.Dense is Dense",
            program,
        )
        library = {"__name__": "tf_keras.later"}
        exec("import tensorflow as tf", library)
    assert (program["v1"], program["v2"], program["ipu"]) == (
        tf,
        library["tf"].compat.v2,
        meshipu.ipu,
    )
    assert (program["Saver"], program["placeholder"]) == (tf.train.Saver, tf.placeholder)
    assert program["tensorflow"].__version__ == tf.__version__
    assert library["tf"] is sys.modules["tensorflow"]


IPU_PROGRAM = """
import tensorflow as tf
from ipu_sparse_ops import layers, optimizers, sparse, sparse_training
from ipu_tensorflow_addons.layers import rnn_ops
from tensorflow.compiler.plugin.poplar.ops import gen_ipu_ops
from tensorflow.python import ipu
from tensorflow.python.ipu.ops.cross_replica_ops import cross_replica_sum
from tensorflow.python.ipu.scopes import ipu_scope

config = ipu.config.IPUConfig()
config.auto_select_ipus = 4
config.configure_ipu_system()
x = tf.placeholder(tf.float32, [2])
with ipu_scope("/device:IPU:0"):
    (total,) = ipu.ipu_compiler.compile(cross_replica_sum, [x])
with tf.Session() as session:
    print(session.run(total, {x: [1, 2]}).tolist())
"""


@pytest.mark.full
def test_an_ipu_program_runs_with_its_own_imports(tmp_path):
    (tmp_path / "script.py").write_text(IPU_PROGRAM)
    (tmp_path / "ipu_sparse_ops.py").write_text("raise OSError('needs an IPU')")
    assert meshipu_run("--tf1", "script.py", cwd=tmp_path).stdout == "[4.0, 8.0]\n"
