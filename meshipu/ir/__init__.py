"""The intermediate representation: programs as immutable values that need no TensorFlow.

`types` has values and their dimensions, `ops` the kinds of instruction, and `program` what joins
them. docs/architecture.md follows one program through the compiler.
"""
