#!/usr/bin/env bash
# Runs the tests of the base install in an environment of its own. Further arguments go to pytest.
#   lowest  the oldest Python, and the lowest version of each dependency that pyproject.toml allows
#   newest  the newest Python that torch supports, and the newest dependencies
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
    lowest) python=3.11 resolution=lowest-direct ;;
    newest) python=3.15 resolution=highest ;;
    *) echo "Usage: $0 lowest|newest [arguments for pytest]" >&2 && exit 2 ;;
esac
place=$PWD/.venv/versions/$1
shift

.venv/bin/python -m pip install -q uv
interpreter=$(.venv/bin/uv python find --system "$python" 2>/dev/null) || interpreter=$python
if [ "$interpreter" = "$python" ] && command -v micromamba >/dev/null; then
    [ -d "$place-python" ] || micromamba create -qy -p "$place-python" -c conda-forge "python=$python.*=*_cp${python/./}"
    interpreter=$place-python/bin/python
fi
[ -d "$place" ] || .venv/bin/uv venv -q --python "$interpreter" "$place"
.venv/bin/uv pip install -q --python "$place" --upgrade --resolution "$resolution" --compile-bytecode -e .
.venv/bin/uv pip install -q --python "$place" hypothesis pycocotools safetensors pytest pytest-timeout "pytest-xdist>=3.8"
.venv/bin/uv pip freeze -q --python "$place" | grep -iE '^(torch|torchvision|numpy|numba|pillow|optuna)==' | xargs echo "$("$place/bin/python" -V),"

# Tests of what is not installed are skipped.
env -u CI BASE_INSTALL=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1 "$place/bin/pytest" -n 2 --dist loadgroup --no-loadscope-reorder -rfE "$@"
