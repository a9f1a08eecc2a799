"""Provides rendezvous, process groups, the device mesh and coordinated shutdown."""
