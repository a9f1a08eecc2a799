# What the launch scripts share. Source it; it reads the script's arguments.

fail() {
    echo "error: $*" >&2
    exit 2
}

if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin/python
    [[ -x $PYTHON && -z ${VIRTUAL_ENV:-} ]] || PYTHON=python3
fi
# A step and a save can take far longer than the 30 seconds that both launchers allow.
GRACE=${GRACE:-600}

(($#)) || fail "usage: $0 RECIPE [key=value ...] [flags of fsdp-trainer train]"
arguments=("$@")
named='' resumes=''
for word in "$@"; do
    case $word in
    out=* | --set=out=* | --out | --out=* | --out[_-]dir*) named=1 ;;
    --resume | --resume=*) resumes=1 ;;
    esac
done
if [[ -z $named && ${DEFAULT_OUT:-} ]]; then
    arguments+=("out=$DEFAULT_OUT") named=1
fi
# --resume starts afresh in a folder with no checkpoint, so one command serves both cases.
if [[ $named && -z $resumes ]]; then
    arguments+=(--resume) resumes=1
fi
