"""Trades time for memory, by making values again just before their late uses."""
