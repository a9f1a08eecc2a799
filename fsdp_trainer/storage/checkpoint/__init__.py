"""One checkpoint format for every backend and world size, the run folder, and exports."""
