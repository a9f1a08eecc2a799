"""Holds the scripts that measure the trainer, and the references that `bench` runs."""
