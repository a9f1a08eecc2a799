"""Forms for a CPU alone. Each saves over a tenth of some step: see benchmarks/cpu_forms.py."""
