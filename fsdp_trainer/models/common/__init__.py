"""Layers and helpers that several kinds of model share."""
