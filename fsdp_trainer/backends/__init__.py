"""Implements `contracts.Backend`. Each backend has a folder and an entry in the registry."""
