"""Other ways to compute the ops whose CPU kernels are very slow."""

from typing import Any

from meshipu.backends.tensorflow.convolution import filter_gradient_3d


def for_op(op: Any) -> Any:
    """A function of `op`'s operands that returns its outputs, or else `op` itself."""
    if op.type != "Conv3DBackpropFilterV2" or op.get_attr("data_format") != b"NDHWC":
        return op
    if {*op.get_attr("strides"), *op.get_attr("dilations")} != {1}:
        return op
    same = op.get_attr("padding") == b"SAME"
    return lambda image, sizes, response: [filter_gradient_3d(image, sizes, response, same)]
