"""Ranks: how they meet, the groups that they form, and how they stop together."""
