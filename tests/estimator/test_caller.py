"""What an estimator tells a model function, and what comes back on the hooks."""

import pytest
import tensorflow.compat.v1 as tf

from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.notes import Note, Noted, NoteHook, Stride


def test_a_caller_holds_for_its_own_graph_and_block():
    outer, inner = Caller("outer"), Caller("inner")
    with tf.Graph().as_default():
        with outer.building():
            with tf.Graph().as_default():
                assert Caller.current() == Caller()
                with pytest.raises(KeyError), inner.building():
                    raise KeyError
            assert Caller.current() is outer
        assert Caller.current() == Caller()


def test_notes_are_gathered_from_hooks_and_from_their_listeners(tmp_path):
    class Listener(Noted, tf.train.CheckpointSaverListener):
        pass

    listener = Listener(Note(dimensions={"w": ["rows"]}, periods=(3,)))
    hooks = [
        NoteHook(Note({"batch_size": 4}, {"b": []}, Stride(8), (5,))),
        tf.train.StopAtStepHook(1),
        tf.train.CheckpointSaverHook(str(tmp_path), save_steps=1, listeners=[listener]),
    ]
    joined = Note({"batch_size": 4}, {"b": [], "w": ["rows"]}, Stride(8), (5, 3))
    assert Note.gather(hooks) == joined
