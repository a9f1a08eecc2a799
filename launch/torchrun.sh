#!/usr/bin/env bash
# Train under torchrun, on one node or several. The arguments are those of `fsdp-trainer train`.
#
#   launch/torchrun.sh gpt-124m data.train=tokens out=runs/a --fsdp full_shard
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/torchrun.sh ...     (NODE_RANK=1 on the other)
#   NODES=1:4 MASTER_ADDR=node0 launch/torchrun.sh ...               (nodes may come and go)
#
# With out=FOLDER, the same command resumes from the last checkpoint. docs/launching.md lists
# the variables.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

if ((${RESTARTS:-0})) && [[ -z $resumes ]]; then
    fail "RESTARTS needs out=FOLDER, or each restart would begin a new run."
fi
if [[ ${NODES:-} == *:* ]]; then
    [[ $resumes && ${MASTER_ADDR:-} ]] ||
        fail "With NODES=$NODES, give out=FOLDER, and set MASTER_ADDR to a node that will stay."
    RESTARTS=${RESTARTS:-10}
    meeting=(--nnodes "$NODES" --rdzv-backend c10d --rdzv-id fsdp-trainer
        --rdzv-endpoint "$MASTER_ADDR:${MASTER_PORT:-29500}")
    # Otherwise torchrun publishes the ranks' address only once, and a later node waits for it.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
elif ((${NODES:-1} > 1)); then
    NODE_RANK=${NODE_RANK:-${SLURM_NODEID:-}}
    [[ $NODE_RANK && ${MASTER_ADDR:-} ]] ||
        fail "With NODES=$NODES, set NODE_RANK (from 0) and MASTER_ADDR (the address of node 0)."
    meeting=(--nnodes "$NODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR"
        --master-port "${MASTER_PORT:-29500}")
else
    # Port 0 takes a free one, so that two runs can share a machine.
    meeting=(--rdzv-backend c10d --rdzv-endpoint "127.0.0.1:${MASTER_PORT:-0}"
        --local-addr 127.0.0.1)
fi

# Set as variables, since an older torchrun would refuse the equivalent flags.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=$GRACE
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1

# Run torchrun without its own traceback, which would bury the error that a rank printed.
torchrun='
import sys
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main
try:
    main()
except SignalException as stop:
    sys.exit(128 + stop.sigval)
except ChildFailedError as error:
    sys.exit(2 if any(rank.exitcode == 2 for rank in error.failures.values()) else str(error))
'
# exec, so that a signal to this script is a signal to torchrun, which passes it to every rank.
exec "$PYTHON" -c "$torchrun" "${meeting[@]}" \
    --nproc-per-node "${RANKS:-auto}" --max-restarts "${RESTARTS:-0}" \
    -m fsdp_trainer train "${arguments[@]}"
