import copy
import pickle

import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu.ipu_estimator import IPUEstimator, IPUEstimatorSpec
from meshipu.ipu.ipu_run_config import IPURunConfig, RunConfig
from meshipu.ipu.ipu_session_run_hooks import IPULoggingTensorHook
from tests.ipu.estimators.support import batches, config, input_of, regression

DATA = input_of(*batches(4))
ENDLESS = input_of(*batches(4), repeat=True)


def test_both_orders_of_the_run_configs_arguments_are_understood(tmp_path):
    options = ipu.utils.auto_select_ipus(ipu.utils.create_ipu_config(), [1, 8])
    current, old = (
        IPURunConfig(5, options, 2, 4, 1, 7),
        IPURunConfig(5, options, False, 2, 4, True, 1),
    )
    assert (current.prefetch_depth, current.autosharding) == (7, False)
    assert (old.prefetch_depth, old.autosharding) == (None, True)
    replaced = RunConfig(old, "there").replace(model_dir=str(tmp_path))
    assert replaced.master == "there"
    copies = copy.deepcopy(old), pickle.loads(pickle.dumps(old)), replaced.ipu_run_config
    for each in current, old, *copies:
        assert (each.num_replicas, each.num_shards, each.ordinal) == (2, 4, 1)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: IPURunConfig(num_shards=2), "more than one device, but `ipu_options` is None"),
        (lambda: IPURunConfig(1, ipu.config.IPUConfig(), 2, 2), "configured with 4 devices"),
        (lambda: IPURunConfig(0), "iterations_per_loop is 0"),
        (lambda: RunConfig("folder"), "not an IPURunConfig"),
        (lambda: IPUEstimator(regression), "`config` must be provided with type"),
        (lambda: IPUEstimator(regression, config=tf.estimator.RunConfig()), "must be provided"),
        (lambda: IPUEstimator(regression, None, config("x"), {"input_fn": 1}), "are reserved keys"),
        (lambda: IPUEstimator(lambda mode: 1, config=config("x")), "must include features"),
        (
            lambda: IPUEstimator(regression, config=config("x", 1, 2), eval_batch_size=3),
            r"must be divisible by num_workers \* num_replicas",
        ),
        (
            lambda: IPUEstimatorSpec("eval", eval_metric_ops={"a": 1}, eval_metrics=(dict, [])),
            "cannot contain both eval_metric_ops and eval_metrics",
        ),
        (lambda: IPUEstimatorSpec("eval", host_call=(dict, [])), "only be used in training"),
        (lambda: IPUEstimatorSpec("eval", eval_metrics=dict), "Give .function, list or dict"),
        (lambda: IPULoggingTensorHook(), "never log"),
        (lambda: IPULoggingTensorHook(1, 1), "Cannot provide both"),
    ],
)
def test_wrong_arguments_are_refused_at_once(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda e: e.train(DATA, steps=3), r"steps \(3\) must be a multiple of .*_loop \(2\)"),
        (lambda e: e.evaluate(DATA, steps=1), r"steps \(1\) must be a multiple"),
        (lambda e: e.train(ENDLESS), "One of `num_steps` or `final_step` must be specified"),
        (lambda e: e.evaluate(ENDLESS), "One of `num_steps` or `final_step` must be specified"),
        (lambda e: e.evaluate(lambda: DATA().take(0)), "no batch to evaluate"),
        (lambda e: e.train(lambda: batches(1), steps=2), "input_fn must return Dataset"),
        (lambda e: e.train(lambda: DATA().unbatch().batch(3)), "is not fully defined"),
        (lambda e: e.train(input_of(*batches(2) * 2)), "4 values for each batch"),
    ],
)
def test_wrong_calls_are_refused(tmp_path, use, complaint):
    with pytest.raises(ValueError, match=complaint):
        use(IPUEstimator(regression, config=config(tmp_path, 2)))


def minimizing(wrap=lambda optimizer: optimizer, shard=0, step=lambda: None, **fields):
    def model_fn(features, labels, mode):
        with ipu.scopes.ipu_shard(shard):
            loss = tf.reduce_mean(features * tf.get_variable("w", []))
        update = wrap(tf.train.GradientDescentOptimizer(0.1)).minimize(loss, step())
        return IPUEstimatorSpec(mode, None, loss, update, **fields)

    return model_fn


def accumulating(optimizer):
    return ipu.optimizers.GradientAccumulationOptimizerV2(optimizer, 2)


@pytest.mark.parametrize(
    ("model_fn", "complaint"),
    [
        (minimizing(), "This is not a valid replicated training graph"),
        (minimizing(step=tf.train.get_global_step), "Illegal increment of the `global_step`"),
        (minimizing(accumulating, step=tf.train.get_global_step), "Illegal increment"),
        (minimizing(host_call=(tf.no_op, [])), "host_call is not allowed for iterations_per_loop"),
        (minimizing(ipu.optimizers.CrossReplicaOptimizer, shard=1), "uses 2 shards"),
        (lambda features: None, "model_fn does not take labels, but input_fn returns labels"),
        (lambda features, labels: labels, "must return an EstimatorSpec"),
    ],
)
def test_wrong_models_are_refused_before_anything_is_saved(tmp_path, model_fn, complaint):
    estimator = IPUEstimator(model_fn, config=config(tmp_path, 2, 2))
    with pytest.raises(ValueError, match=complaint):
        estimator.train(DATA)
    assert estimator.latest_checkpoint() is None


def test_evaluation_needs_a_metric(tmp_path):
    with pytest.raises(ValueError, match="must contain either eval_metric_ops or eval_metrics"):
        IPUEstimator(minimizing(), config=config(tmp_path)).evaluate(DATA)


def test_a_logging_hook_that_the_model_ignores_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="forget to call the log function"):
        IPUEstimator(regression, config=config(tmp_path)).train(DATA, [IPULoggingTensorHook(1)])
