"""Timings of meshipu beside stock Mesh TensorFlow. Run `python -m benchmarks.run --help`."""
