"""Research models and methods. Each registers itself, and no other package imports them."""
