"""Plain backpropagation."""

from fsdp_trainer.contracts import Accumulate, Backend, StepPlan, Totals, Update


class Backprop:
    def step(
        self, backend: Backend, plan: StepPlan, accumulate: Accumulate
    ) -> tuple[Totals, Update]:
        totals = accumulate(lambda micro: backend.backward(micro, plan))
        return totals, backend.update(plan)
