"""Stage assignments: reading, setting and refusing them. Nothing is trained here."""

import pytest
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

from meshipu import ipu
from meshipu.ipu.keras import PipelineStage
from tests.ipu.keras import models
from tests.ipu.keras.models import FEATURES, TARGETS, stages_of


@pytest.fixture(autouse=True)
def scope(graph):
    with models.on(2):
        yield


def chain(count=3):
    return keras.Sequential([layers.Activation("tanh", name=f"a{i}") for i in range(count)])


def test_a_shared_layer_has_a_record_for_each_call():
    records = models.functional().get_pipeline_stage_assignment()
    assert {type(x) for x in records} == {ipu.keras.FunctionalLayerPipelineStageAssignment}
    shared = [x for x in records if x.layer.name == "shared"]
    assert sorted((x.node_index, x.pipeline_stage) for x in shared) == [(0, 0), (1, 1)]
    assert (len(records), records[-1].layer.name) == (6, "last")
    assert records[-1].inbound_layers == [records[-2].layer]


def test_a_calls_stage_wins_over_its_layers():
    x = keras.Input([2])
    with PipelineStage(0):
        first, second = layers.Dense(2), layers.Dense(2)
    hidden = first(x)
    with PipelineStage(1):
        y = chain(2)(second(hidden))
    assert stages_of(keras.Model(x, y)) == [0, 1, [1, 1]]


def test_a_subclass_is_traced_once_it_is_built():
    model = models.Subclass()
    with pytest.raises(RuntimeError, match="build"):
        model.get_pipeline_stage_assignment()
    model.build((3, 5))
    assert stages_of(model) == [[0, 0, 0], 0, 0, 0, 0, 1, 1, 1]
    records = model.get_pipeline_stage_assignment()
    assert isinstance(records[0], ipu.keras.NestedModelPipelineStageAssignment)
    assert isinstance(records[1], ipu.keras.ModelLayerPipelineStageAssignment)
    records[0].pipeline_stage_assignments[2].pipeline_stage = 1
    with pytest.raises(ValueError, match="dependency on the later stage 1"):
        model.set_pipeline_stage_assignment(records)
    for record in records[1:]:
        record.pipeline_stage = 1
    model.set_pipeline_stage_assignment(records)
    assert stages_of(model) == [[0, 0, 1], *[1] * 7]
    assert stages_of(model.block) == [None] * 3
    assert not model.losses
    model.reset_pipeline_stage_assignment()
    assert stages_of(model) == [[None] * 3, *[None] * 7]


def test_a_subclass_is_built_on_inputs_of_any_type():
    class Lookup(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(4, 2)

        def call(self, inputs):
            return self.table(tf.bitwise.bitwise_and(inputs["ids"], 3))

    model = Lookup()
    model.build({"ids": keras.Input([3], dtype="int32")})
    assert model.built
    assert stages_of(model) == [None, None]


@pytest.mark.parametrize(
    "given, phrase",
    [
        ((0, 1, 1), "needs to be a list"),
        ([0, 1], r"\(2\) does not match .* \(3\)"),
        ([1, 1, 2], "start at 0"),
        ([0, 2, 2], "rise by 0 or 1"),
        ([0, 1, 0], "dependency on the later stage"),
        ([0, None, 1], "'a1' has none"),
        ([0, -1, 1], "at least 0"),
        ([0, 0.5, 1], "whole number"),
        ([0, "1", 1], "needs to be a SequentialLayerPipelineStageAssignment"),
    ],
)
def test_a_bad_assignment_leaves_the_old_one(given, phrase):
    model = chain()
    model.set_pipeline_stage_assignment([0, 0, 1])
    with pytest.raises(ValueError, match=phrase):
        model.set_pipeline_stage_assignment(given)
    assert stages_of(model) == [0, 0, 1]


def test_records_keep_their_order():
    model = models.functional()
    with pytest.raises(ValueError, match="out of order"):
        model.set_pipeline_stage_assignment(model.get_pipeline_stage_assignment()[::-1])


def test_changing_the_layers_invalidates_the_assignment():
    model = chain()
    model.set_pipeline_stage_assignment([0, 1, 1])
    model.pop()
    model.add(layers.Dense(2))
    assert stages_of(model) == [0, 1, None]
    with pytest.raises(ValueError, match="no longer valid"):
        model.predict(FEATURES, 3)


def test_misplaced_scopes():
    x = keras.Input([2])
    with pytest.raises(ValueError, match="at least 0"):
        PipelineStage(-1)
    with PipelineStage(0):
        hidden = layers.Dense(2)(x)
        with pytest.raises(RuntimeError, match="nested"), PipelineStage(1):
            pass
    with pytest.raises(ValueError, match="'loose' has none"):
        keras.Model(x, layers.Dense(2, name="loose")(hidden))


def test_a_pipeline_that_cannot_run():
    model = models.functional()
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="steps_per_replica has not been set"):
        model.fit(FEATURES, TARGETS, 3)
    model.set_pipelining_options(1, device_mapping=[0, 1, 1])
    with pytest.raises(ValueError, match="Each stage must be mapped"):
        model.fit(FEATURES, TARGETS, 3)
    model.set_pipelining_options(device_mapping=[0, 2])
    with pytest.raises(ValueError, match=r"has 2 IPUs .* multiple of 4"):
        model.fit(FEATURES, TARGETS, 3)
    records = model.get_pipeline_stage_assignment()
    records[-1].pipeline_stage = 3
    model.set_pipeline_stage_assignment(records)
    with pytest.raises(RuntimeError, match=r"stages \[2\] .* no layers"):
        model.predict(FEATURES, 3)


@pytest.mark.parametrize("method", ["call", "predict_step"])
def test_a_pipeline_refuses_overrides(method):
    def own(self, x, training=None, mask=None):
        return getattr(keras.Sequential, method)(self, x)

    model = type("Own", (keras.Sequential,), {method: own})(chain(2).layers)
    model.set_pipeline_stage_assignment([0, 1])
    with pytest.raises(RuntimeError, match=f"`{method}` .* overridden"):
        model.predict(FEATURES, 3)


def test_the_summary():
    lines = []
    models.functional().print_pipeline_stage_assignment_summary(70, lines.append)
    assert lines[4].split()[:3] == ["first", "(Dense)", "(0)"]
    assert [line[-1] for line in lines[4:-1]].count("1") == 4
    assert max(map(len, lines)) == 70
