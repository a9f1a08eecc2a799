"""Holds the layers and helpers that several kinds of model share."""
