"""The implementations of `contracts.Backend`: one folder each, with an entry in the registry."""
