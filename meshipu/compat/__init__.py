"""Puts back the names that old programs import. `internals` has those that we use."""
