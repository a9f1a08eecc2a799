#!/usr/bin/env bash
# Train under the deepspeed launcher, on one node. The arguments are those of `fsdp-trainer train`.
#
#   launch/deepspeed.sh gpt-124m data.train=tokens out=runs/a --deepspeed ds_configs/zero2.json
#
# With out=FOLDER, the same command resumes from the last checkpoint. On several nodes use
# torchrun.sh, which takes --deepspeed too. docs/launching.md lists the variables.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

((${NODES:-1} == 1)) || fail "For several nodes use launch/torchrun.sh; it takes --deepspeed too."
command=("$PYTHON" -m deepspeed.launcher.runner --hostfile /dev/null --quiet
    --master_port "${MASTER_PORT:-29500}" ${RANKS:+--num_gpus "$RANKS"}
    --module fsdp_trainer train "${arguments[@]}")
if setpriv --pdeathsig TERM true 2>/dev/null; then
    command=(setpriv --pdeathsig TERM "${command[@]}") # ends with this script, even on kill -9
fi

# The launcher passes no signal on, and its child kills the ranks 30 seconds after one. So both
# are kept out of the terminal's process group, and signals go straight to the ranks below them.
stop='
import contextlib, os, signal, sys, psutil
launcher, grace = map(int, sys.argv[1:])
with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
    ranks = [rank for child in psutil.Process(launcher).children() for rank in child.children()]
    for rank in ranks:
        rank.terminate()
    if not ranks or psutil.wait_procs(ranks, grace)[1]:
        os.killpg(launcher, signal.SIGKILL)
'
set -m
"${command[@]}" </dev/null &
launcher=$!
set +m
trap 'signalled=1; "$PYTHON" -c "$stop" $launcher "$GRACE" || true' INT TERM HUP USR1

signalled=1
while ((signalled)); do # a signal ends `wait` early
    signalled=0 status=0
    wait $launcher || status=$?
done
exit $status
