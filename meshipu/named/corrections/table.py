"""Every correction to Mesh TensorFlow, with what stock does wrong.

Those to its model library wait in `named/library/table.py` until their modules are imported.
"""

from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.named.corrections import (
    arithmetic,
    convolutions,
    decoding,
    dimensions,
    gradients,
    indices,
    layers,
    loops,
    optimizers,
    printing,
    selection,
    shapes,
    softmax,
)
from meshipu.named.corrections.entry import Correction

_TIMES_ZERO = "Multiplies the entries that it leaves out by zero, so an infinity there gives NaN."
_SCALARS = "With a number, ignores output_shape, and rounds the number to float16's range first."
_ROUNDS_DOWN = "Rounds strided output sizes down where TensorFlow rounds up."
_NO_OVERHANG = "With padding 'VALID', leaves the filter's overhang out of the output size."
_OFF_GRID = "With a stride, samples other positions than the convolution of the whole image."
_WIDE_FILTERS = "Fails, or returns blocks of the wrong size, unless filter and stride are 2."
_TWO_SIZES = "Takes one name with two sizes for two dimensions, and forms their outer product."
_UNNAMED = "Refuses a gradient without naming the operation."
_LAST_PATTERN = "Ignores the schedules of all patterns but the last."
_TIES = "Gives the whole gradient to each entry of a tie."
_ABSENT = "Takes a dimension that its input lacks, or refuses it without naming it."

# Functions that need no other correction, with the arguments that name their input's dimensions.
_TAKE_DIMENSIONS = (
    ("ops", "concat", "concat_dim_name"),
    ("ops", "halo_exchange", "blocks_dim", "block_size_dim"),
    ("ops", "left_halo_exchange", "blocks_dim", "block_size_dim"),
    ("ops", "mtf_slice", "slice_dim_name"),
    ("ops", "shift", "dim"),
    ("ops", "unstack", "dim"),
    ("layers", "annealed_dropout", "noise_shape"),
    ("layers", "compress_mean", "dim"),
    ("layers", "dense", "reduced_dims", "expert_dims"),
    ("layers", "dense_product", "reduced_dims"),
)


def _stock(module: str, name: str) -> Any:
    return getattr(getattr(mtf, module), name)


CORRECTIONS = (
    Correction(
        "ops.softmax",
        softmax.softmax,
        "Exponentiates a rounded logarithm, which loses digits and takes two more passes.",
    ),
    Correction("ops.log_softmax", softmax.log_softmax, "Gives 0 all along a row masked with -1e9."),
    Correction(
        "ops.reduce_logsumexp", softmax.reduce_logsumexp, "Gives NaN for a row of minus infinity."
    ),
    Correction(
        "layers.softmax_cross_entropy_with_logits",
        softmax.softmax_cross_entropy_with_logits,
        "Gives NaN when any class is masked with minus infinity.",
    ),
    Correction(
        "layers.sigmoid_cross_entropy_with_logits",
        softmax.sigmoid_cross_entropy_with_logits,
        "Has the wrong gradient at a logit of zero.",
    ),
    Correction("ops.gather", indices.gather, _ABSENT),
    Correction(
        "ops.OneHotOperation.lower",
        indices.lower_one_hot,
        "Gives zeros for a label, or an index into a table, that is out of range.",
    ),
    *(
        Correction(f"{module}.{name}", dimensions.having(_stock(module, name), *arguments), _ABSENT)
        for module, name, *arguments in _TAKE_DIMENSIONS
    ),
    Correction("ops.where", selection.where, _TIMES_ZERO),
    Correction("ops.cumsum", selection.cumsum, _TIMES_ZERO),
    Correction("ops.dynamic_shift", selection.dynamic_shift, _TIMES_ZERO),
    Correction("ops.reduce_first", selection.reduce_first, _TIMES_ZERO),
    Correction(
        "ops.top_k",
        selection.top_k,
        "For k from 2 to 4, hides each winner by adding -1e9, so it can win again.",
    ),
    Correction(
        "ops.Print", printing.print_values, "Needs a list and a message; prints no gradient."
    ),
    Correction("ops.mtf_pow", arithmetic.power, "Takes the logarithm of a negative base."),
    Correction("ops.add", arithmetic.add, _SCALARS),
    Correction("ops.sub", arithmetic.sub, _SCALARS),
    Correction("ops.multiply", arithmetic.multiply, _SCALARS),
    Correction("ops.divide", arithmetic.divide, f"{_SCALARS} Fails late on integers."),
    Correction(
        "ops.reduce_mean", arithmetic.reduce_mean, "Fails on integers, and overflows in float16."
    ),
    Correction("ops.constant", arithmetic.constant, "Tries to fit a whole array into each slice."),
    Correction(
        "ops.slicewise",
        arithmetic.slicewise,
        "Takes a scalar output shape for none, and fails on its default for splittable_dims.",
    ),
    Correction("ops.cwise", arithmetic.cwise, "Matches its inputs by position instead of by name."),
    Correction(
        "ops.MeshImpl.broadcast_impl",
        arithmetic.broadcast_slices,
        "Broadcasts by adding zeros, which fails for the bool condition of the corrected where.",
    ),
    Correction(
        "ops.convert_to_dimension",
        shapes.convert_to_dimension,
        "Refuses a NumPy integer or a tf.Dimension as a size.",
    ),
    Correction(
        "ops.Shape.__init__",
        shapes.shape_init,
        "Hashes its dimensions before converting them, which a tf.Dimension does not allow.",
    ),
    Correction("ops.Shape.__sub__", shapes.shape_without, "Ignores names, or fails on them."),
    Correction(
        "ops.tensor_dim_to_mesh_dim_size",
        shapes.count_parts,
        "Takes a dimension that has several axes for whole, so a replica's batch is the whole one.",
    ),
    Correction("ops._infer_binary_broadcast_shape", shapes.binary_broadcast_shape, _TWO_SIZES),
    Correction("ops.einsum", shapes.einsum, _TWO_SIZES),
    Correction(
        "ops.get_variable",
        shapes.get_variable,
        "Returns the variable of a used name even when another shape is asked for.",
    ),
    Correction(
        "ops.while_loop",
        loops.while_loop,
        "With num_loop_vars, passes values through trainable variables, whose reads go stale.",
    ),
    Correction(
        "ops.serialize_training_step",
        loops.serialize_training_step,
        "Reports parts that do not divide the batch as a failed internal reshape.",
    ),
    Correction(
        "ops.MinMaxOperation.gradient",
        gradients.min_max_gradient,
        f"Gives a broadcast argument a gradient of the output's shape. {_TIES}",
    ),
    Correction("ops.ReduceOperation.gradient", gradients.reduce_gradient, _TIES),
    Correction(
        "ops.UnstackOperation.gradient", gradients.unstack_gradient, "Fails on an unused output."
    ),
    Correction(
        "ops.SlicewiseOperation.gradient",
        gradients.slicewise_gradient,
        "Fails on an unused output, and sends gradients on into integer inputs.",
    ),
    Correction(
        "ops.PoolOperation.gradient",
        gradients.pool_gradient,
        "Fails when the window does not divide the image.",
    ),
    Correction("ops.Operation.gradient", gradients.refuse_gradient, _UNNAMED),
    Correction("ops.BinaryOpWithBroadcasting.gradient", gradients.refuse_gradient, _UNNAMED),
    Correction(
        "ops._recompute_grad_grad",
        gradients.recomputed_gradients,
        "Delays the recomputation by adding 1e-30 times a sum over the whole gradient.",
    ),
    Correction(
        "ops.gradients",
        gradients.gradients,
        "Silently drops the gradient of a tensor that the body of a while_loop reads.",
    ),
    Correction(
        "ops.Conv2dOperation.__init__",
        convolutions.with_true_sizes(mtf.Conv2dOperation, "hw", transposed=False),
        _ROUNDS_DOWN,
    ),
    Correction(
        "ops.Conv3dOperation.__init__",
        convolutions.with_true_sizes(mtf.Conv3dOperation, "dhw", transposed=False),
        _ROUNDS_DOWN,
    ),
    Correction(
        "ops.Conv2dTransposeOperation.__init__",
        convolutions.with_true_sizes(mtf.Conv2dTransposeOperation, "hw", transposed=True),
        _NO_OVERHANG,
    ),
    Correction(
        "ops.Conv3dTransposeOperation.__init__",
        convolutions.with_true_sizes(mtf.Conv3dTransposeOperation, "dhw", transposed=True),
        _NO_OVERHANG,
    ),
    Correction(
        "layers.conv2d_with_blocks",
        convolutions.blocks_2d(mtf.layers.conv2d, transposed=False),
        _OFF_GRID,
    ),
    Correction(
        "layers.conv3d_with_blocks",
        convolutions.blocks_3d(mtf.layers.conv3d, transposed=False),
        _OFF_GRID,
    ),
    Correction(
        "layers.conv2d_transpose_with_blocks",
        convolutions.blocks_2d(mtf.layers.conv2d_transpose, transposed=True),
        _WIDE_FILTERS,
    ),
    Correction(
        "layers.conv3d_transpose_with_blocks",
        convolutions.blocks_3d(mtf.layers.conv3d_transpose, transposed=True),
        _WIDE_FILTERS,
    ),
    Correction(
        "ops.dropout",
        layers.dropout,
        "Checks no range, refuses its older signature, and says nothing when given a likely rate "
        "as the keep probability.",
    ),
    Correction(
        "layers.layer_norm",
        layers.layer_norm,
        "Silently shares weights between unnamed calls, and overflows in float16.",
    ),
    Correction(
        "layers.batch_norm",
        layers.batch_norm,
        "Starts the moving mean at random, and rounds the moving statistics to 16 bits.",
    ),
    Correction(
        "optimize.SgdOptimizer.apply_grad",
        optimizers.sgd_step,
        "Multiplies by the learning rate in 16 bits, where small steps vanish.",
    ),
    Correction(
        "optimize.MomentumOptimizer.apply_grad",
        optimizers.momentum_step,
        "Applies the velocity of the step before, so the first step moves nothing.",
    ),
    Correction(
        "optimize.AdamWeightDecayOptimizer.apply_grad",
        optimizers.adam_step,
        "Fails on weight decay unless the activations are float32.",
    ),
    Correction(
        "optimize.AdamWithMultiLRSchedule.apply_grad",
        optimizers.with_schedules(mtf.optimize.AdamWeightDecayOptimizer, "learning_rate"),
        _LAST_PATTERN,
    ),
    Correction(
        "optimize.AdafactorWithMultiLRSchedule.apply_grad",
        optimizers.with_schedules(mtf.optimize.AdafactorOptimizer, "_learning_rate"),
        _LAST_PATTERN,
    ),
    Correction(
        "beam_search.beam_search",
        decoding.beam_search,
        "Given a layout, keeps two candidates from each slice of the vocabulary, so the result "
        "depends on the layout. Fails without states.",
    ),
    Correction("beam_search.greedy_decode", decoding.greedy_decode, "Fails without states."),
)
