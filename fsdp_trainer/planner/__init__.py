"""Predicts a run's memory before it starts, and finds settings that fit a card."""
