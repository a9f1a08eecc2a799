"""Each research model and method registers itself, and no other package imports it."""
