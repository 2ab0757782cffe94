"""Devices, servers, random numbers and sliced variables."""
