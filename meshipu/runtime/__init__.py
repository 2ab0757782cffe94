"""Devices, collectives, random numbers and sliced variables."""
