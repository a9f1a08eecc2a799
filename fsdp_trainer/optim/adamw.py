"""AdamW: fp32 weights all at once, and bf16 ones with stochastic rounding."""

from __future__ import annotations

from collections.abc import Sequence

from fsdp_trainer.contracts import ParamGroup, Shard
from fsdp_trainer.kernels.updates.adamw import adamw_fp32, adamw_update
from fsdp_trainer.optim.base import Job, ShardOptimizer, Step, count_step, fp32_batches

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(ShardOptimizer):
    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        for key in MOMENTS:
            self._state.add_rows(param, key)
        self._state.add_replicated(param, "step")

    def _settings(self, job: Job) -> list[float]:
        return [job.lr, job.weight_decay, *self._config.betas, self._config.eps]

    def _step(self, jobs: Sequence[Job], step: Step) -> None:
        count_step([self._state[job.name, "step"].data for job in jobs], step.skip)
        self._step_counted(jobs, step)

    def _step_counted(self, jobs: Sequence[Job], step: Step) -> None:
        flags = step.divisor, step.skip
        for batch in fp32_batches(jobs):
            weights, grads = [job.param.data for job in batch], [job.grad for job in batch]
            first, second, counts = (
                [self._state[job.name, key].data for job in batch] for key in (*MOMENTS, "step")
            )
            adamw_fp32(weights, first, second, grads, counts, *flags, self._settings(batch[0]))
        for job in jobs:
            if not job.fp32:
                shards = [job.param, *(self._state[job.name, key] for key in MOMENTS)]
                w, m, v = (shard.data.view(-1) for shard in shards)
                count, rounding = self._state[job.name, "step"].data, step.rounding(*shards)
                grad = job.grad.view(-1)
                adamw_update(w, m, v, grad, count, *flags, *rounding, self._settings(job))
