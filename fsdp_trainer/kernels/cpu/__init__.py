"""Forms for a CPU alone. benchmarks/cpu_forms.py measures what each saves of a step."""
