"""The one training loop, in `training`, and a module for each of its guarantees."""
