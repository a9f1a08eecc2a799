"""SGD with momentum, as `torch.optim.SGD` defines it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fsdp_trainer.contracts import ParamGroup, Shard
from fsdp_trainer.kernels.updates.sgd import sgd_fp32, sgd_update
from fsdp_trainer.optim.base import Job, ShardOptimizer, Step, fp32_batches


class SGD(ShardOptimizer):
    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        if self._config.effective_momentum:
            self._state.add_rows(param, "momentum_buffer")

    def _step(self, jobs: Sequence[Job], step: Step) -> None:
        momentum = self._config.effective_momentum

        def buffers(*jobs: Job) -> list[Shard]:
            return [self._state[job.name, "momentum_buffer"] for job in jobs] if momentum else []

        for batch in fp32_batches(jobs):
            weights, grads = [job.param.data for job in batch], [job.grad for job in batch]
            kept = [shard.data for shard in buffers(*batch)]
            settings = [batch[0].lr, batch[0].weight_decay, momentum]
            sgd_fp32(weights, kept, grads, step.divisor, step.skip, settings)
        for job in jobs:
            if not job.fp32:
                descend(job, step, job.grad, step.divisor, buffers(job), momentum)


def descend(
    job: Job,
    step: Step,
    direction: Tensor,
    divisor: Tensor,
    buffers: Sequence[Shard] = (),
    momentum: float = 0.0,
) -> None:
    """Steps one weight along `direction / divisor`. Adafactor and Muon use it too."""
    weight, *kept = (shard.data.view(-1) for shard in (job.param, *buffers))
    rounding, settings = step.rounding(job.param, *buffers), [job.lr, job.weight_decay, momentum]
    sgd_update(weight, kept, direction.view(-1), divisor, step.skip, *rounding, settings)
