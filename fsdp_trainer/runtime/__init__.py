"""Describes the machine and the libraries that a run finds. This file imports none of them."""
