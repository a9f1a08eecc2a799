"""Plain backpropagation."""

from fsdp_trainer.contracts import Backend, Stage, Sweep, Totals, Update


class Backprop:
    def step(self, backend: Backend, stage: Stage, sweep: Sweep) -> tuple[Totals, Update]:
        totals = sweep(lambda micro: backend.backward(micro, stage))
        return totals, backend.update(stage)
