"""Recipes: their schema, and how they are read. Nothing here imports torch."""
