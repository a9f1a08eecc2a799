"""Wraps other libraries' private names, one file for each. pyproject.toml bounds their versions."""
