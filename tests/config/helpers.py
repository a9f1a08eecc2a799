import argparse

import pytest

from fsdp_trainer.cli.main import parse_arguments
from fsdp_trainer.cli.options import add_recipe_arguments, recipe_from
from fsdp_trainer.errors import UserError


def from_command(*words):
    """The config that `train` would run with these arguments."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_recipe_arguments(parser)
    return recipe_from(parse_arguments(parser, [str(word) for word in words]))


def refusal(function, *args, **kwargs):
    with pytest.raises(UserError) as caught:
        function(*args, **kwargs)
    message = str(caught.value)
    assert len(message) < 800, "a message is a few lines"
    return message
