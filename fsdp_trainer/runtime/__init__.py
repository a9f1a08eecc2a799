"""The machine and the libraries that a run finds there. This file imports none of them."""
