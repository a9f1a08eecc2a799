"""Defines the one exception that means a mistake of the user's rather than a bug of ours."""


class UserError(Exception):
    """It exits with status 2 and no traceback. Name the key or file, the cause and the remedy."""
