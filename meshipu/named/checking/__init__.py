"""Checks that a graph trains under other layouts as it does on one device."""
