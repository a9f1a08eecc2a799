"""Defines recipes and reads them. Nothing here imports torch."""
