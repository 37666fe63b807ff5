#!/usr/bin/env bash
# Installs speedtune outside the checkout, with its base dependencies only, and uses it as a newcomer would.
# Each argument is "wheel" or "git". The git install is of the last commit.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export SPEEDTUNE_OFFLINE=1 AWS_EC2_METADATA_DISABLED=true HF_HUB_OFFLINE=1 NO_ALBUMENTATIONS_UPDATE=1

# From a copy, so that nothing stale in build/ gets into the wheel.
mkdir "$work/source"
tar c --exclude __pycache__ pyproject.toml README.md LICENSE speedtune search_spaces storage | tar x -C "$work/source"
.venv/bin/python -m pip wheel -q --no-deps -w "$work" "$work/source"
for name in speedtune/py.typed licenses/LICENSE speedtune/search_spaces/default.toml speedtune/storage/env.py bootstrap/sitecustomize.py; do
    .venv/bin/python -m zipfile -l "$work"/speedtune-*.whl | grep -F "$name" >/dev/null || { echo "The wheel lacks $name" >&2; exit 1; }
done

.venv/bin/python -m venv --without-pip "$work/env"
.venv/bin/python scripts/link_base.py "$work"/speedtune-*.whl "$work/env"
cd "$work"
for way in "$@"; do
    [ "$way" = wheel ] && what=$(echo speedtune-*.whl) || what="git+file://$checkout"
    "$checkout/.venv/bin/python" -m pip --python env/bin/python install -q --no-deps --force-reinstall "$what"
    "$checkout/.venv/bin/python" -m pip --python env/bin/python check
    export SPEEDTUNE_HOME=$work/home-$way
    env/bin/speedtune optimize --dataset random:count=64,size=32 --batch-size 8 --trials 4 --cutoff 0.05 --verbose >optimize.txt
    grep "ffcv .*not installed" optimize.txt >/dev/null
    env/bin/speedtune best | cmp - optimize.txt
    (cd "$checkout" && "$work/env/bin/python" -m speedtune best) | cmp - optimize.txt  # The checkout hides the install.
    env/bin/speedtune report
    env/bin/python - <<'PYTHON'
import re, subprocess, urllib.request

with subprocess.Popen(["env/bin/speedtune", "dashboard", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
    try:
        url = re.search(r"http://\S+", server.stdout.readline())[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"random:count=64" in direct.open(f"{url}api/studies", timeout=60).read()
    finally:
        server.kill()
PYTHON
    echo "Installed ($way): speedtune optimizes, and shows its result, report and dashboard."
done
