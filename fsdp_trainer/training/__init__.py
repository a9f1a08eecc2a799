"""Builds a run from a config, and takes its steps."""
