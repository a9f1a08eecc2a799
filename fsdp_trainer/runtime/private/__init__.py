"""Private names of other libraries, one file for each. pyproject.toml bounds their versions."""
