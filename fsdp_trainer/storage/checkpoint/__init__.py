"""Holds the one checkpoint format of every backend and world size, run folders and exports."""
