"""Checkpoints, exports, tensor files and object storage."""
