"""The one exception that means a mistake of the user's rather than a bug of ours."""


class UserError(Exception):
    """Shown without a traceback, with exit status 2. Name the key or file, cause and remedy."""
