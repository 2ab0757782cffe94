"""Builds and runs small IPU programs."""

import collections

import tensorflow.compat.v1 as tf

from meshipu import ipu


def configure(ipus, recompute=False):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.allow_recompute = recompute
    config.configure_ipu_system()


def compiled(function, *inputs):
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        return ipu.ipu_compiler.compile(function, list(inputs))


def infeed_of(*arrays):
    """An infeed whose elements are the arrays' rows."""
    return ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(arrays))


def started(*infeeds):
    """A session with its variables and infeeds initialized."""
    session = tf.Session()
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    session.run([infeed.initializer for infeed in infeeds])
    return session


def traced(session, fetches):
    """Runs once, and returns (device, node name, op type, start, end) for each op that ran."""
    metadata = tf.RunMetadata()
    options = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)
    session.run(fetches, options=options, run_metadata=metadata)
    return [
        (
            device.device.rpartition("device:")[2],
            node.node_name,
            node.timeline_label.partition(" = ")[2].partition("(")[0],
            node.all_start_nanos,
            node.all_start_nanos + node.all_end_rel_nanos,
        )
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
    ]


def devices_of(trace, kind, name=""):
    """How often ops of a kind, with `name` in theirs, ran on each device."""
    return collections.Counter(
        device for device, node, op, _, _ in trace if op.endswith(kind) and name in node
    )
