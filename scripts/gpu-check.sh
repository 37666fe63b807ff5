#!/usr/bin/env bash
# Runs the CUDA tests and benchmarks/gpu_check.py, with no network, and ends after 10 minutes at the latest.
# It takes torch, torchvision, NumPy, Pillow and any Numba from $PYTHON, and what else that lacks from .gpu-wheels.
#   gpu-check.sh [--rehearse]
#   gpu-check.sh --download 3.12    fills .gpu-wheels for that Python, on a machine with a network
set -euo pipefail
cd "$(dirname "$0")/.."
export SPEEDTUNE_OFFLINE=1 AWS_EC2_METADATA_DISABLED=true HF_HUB_OFFLINE=1 NO_ALBUMENTATIONS_UPDATE=1
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}

if [ "${1:-}" = --download ]; then
    target=(--only-binary :all: --python-version "$2" -d .gpu-wheels)
    for platform in manylinux_2_28 manylinux_2_24 manylinux2014; do target+=(--platform "${platform}_x86_64"); done
    rm -rf .gpu-wheels
    "$python" -m pip download -q "${target[@]}" alembic braceexpand cloudpickle colorlog plotly platformdirs psutil \
        pytest pytest-timeout pyyaml rich setuptools threadpoolctl tqdm typer xxhash
    # Their own requirements would bring torch, NumPy and scikit-learn.
    "$python" -m pip download -q "${target[@]}" --no-deps bottle optuna optuna-dashboard simplejpeg torchdata webdataset
    exec du -sh .gpu-wheels
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if ! "$python" -P -c "import importlib.metadata as m; m.version('speedtune')" 2>/dev/null; then
    [ -d .gpu-wheels ] || { echo "Run make setup here, or carry what make gpu-wheels downloads." >&2 && exit 1; }
    lacking=$("$python" -c "
import importlib.metadata as m, pathlib
print(*(wheel for wheel in pathlib.Path('.gpu-wheels').iterdir() if not [*m.distributions(name=wheel.name.split('-')[0])]))")
    mkdir "$work/source"
    tar c --exclude __pycache__ pyproject.toml README.md LICENSE speedtune search_spaces storage | tar x -C "$work/source"
    # shellcheck disable=SC2086
    "$python" -m pip install -q --no-index --find-links .gpu-wheels --no-deps --target "$work/site" "$work/source" $lacking
    export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH}
fi

status=0
timeout 150 env -u CI "$python" -P -m pytest -q -m gpu -p no:cacheprovider tests/system/test_cuda.py tests/contract/test_run_handover.py || status=$?
timeout $((590 - SECONDS)) "$python" benchmarks/gpu_check.py "$@" 2>"$work/log" || { status=$? && tail -30 "$work/log" >&2; }
echo "It took $SECONDS s."
exit $status
