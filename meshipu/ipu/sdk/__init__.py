"""The modules of Graphcore's SDK that programs import from outside `tensorflow.python.ipu`."""
