"""Explains and compares layouts: what a run will cost, as values, text, JSON and HTML."""
