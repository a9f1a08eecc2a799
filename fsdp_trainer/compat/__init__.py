"""Other programs' ways of describing a run: the original scripts' flags and DeepSpeed JSON."""
