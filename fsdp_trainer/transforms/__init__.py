"""Changes to a model before a backend takes it."""
