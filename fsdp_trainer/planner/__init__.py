"""Predicts a run's memory and time before it starts, and finds the fastest settings that fit."""
