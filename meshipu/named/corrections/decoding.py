"""Beam search and greedy decoding."""

import functools
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.named.corrections.common import by_name

_stock_beam_search = mtf.beam_search.beam_search
_stock_greedy_decode = mtf.beam_search.greedy_decode


@functools.wraps(_stock_beam_search)
def beam_search(*args: Any, **kwargs: Any) -> Any:
    given = by_name(_stock_beam_search, args, kwargs)
    # Without a layout, stock ranks the whole vocabulary.
    exact = {"layout": None, "mesh_shape": None, "states": given.get("states") or []}
    return _stock_beam_search(**given | exact)


@functools.wraps(_stock_greedy_decode)
def greedy_decode(*args: Any, **kwargs: Any) -> Any:
    given = by_name(_stock_greedy_decode, args, kwargs)
    return _stock_greedy_decode(**given | {"initial_states": given.get("initial_states") or []})
