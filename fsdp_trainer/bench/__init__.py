"""Runs benchmark cases in fresh processes, beside references that share none of our tuning."""
