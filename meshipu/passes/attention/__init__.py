"""Finds attention in a whole program, for a back end that has a better way to compute it."""
