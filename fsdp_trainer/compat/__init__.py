"""Translates the original scripts' command lines. Only `cli` uses it, before parsing a recipe."""
