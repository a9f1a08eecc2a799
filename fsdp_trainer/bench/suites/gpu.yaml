title: On a GPU under a 13.6 GiB cap
method: >
  The cases of the fit and reference suites, run for longer, with the allocator capped at 13.6 GiB
  on any card. A case that needs more is recorded as out of memory.
needs_gpu: true
include: [fit, reference]
override:
  cap_gib: 13.6
  warmup: 2
  steps: 8
  repeats: 2
