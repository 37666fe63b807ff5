#!/usr/bin/env bash
# Makes .venv with speedtune and every optional library that can be had here. Safe to run again.
# With "test", it also installs the development tools, a browser, FFmpeg, and the MinIO and PostgreSQL servers.
set -euo pipefail
cd "$(dirname "$0")/.."

FFCV_PACKAGES="g++ libopencv-dev libturbojpeg0-dev pkg-config libgl1 libglib2.0-0"

# Says what is being installed. The installer's output goes to a log, whose end is shown if it fails.
quietly() {
    local began=$SECONDS
    printf 'Installing %s ... ' "$1" >&2
    shift
    if "$@" >>.venv/setup.log 2>&1; then
        echo "$((SECONDS - began)) s" >&2
    else
        echo "failed. This is the end of .venv/setup.log:" >&2
        tail -n 15 .venv/setup.log >&2
        return 1
    fi
}

# Installs Debian packages as root, and otherwise says how.
system_install() {
    local purpose=$1
    shift
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        quietly "the system packages for $purpose" env DEBIAN_FRONTEND=noninteractive \
            sh -c 'apt-get update -q && apt-get install -qy --no-install-recommends "$@"' apt "$@" && return
    fi
    echo "Going on without $purpose. To get it, run this and then make again:" >&2
    echo "  sudo apt-get install --no-install-recommends $*" >&2
    return 1
}

# Installs the project with one extra, unless that was done since pyproject.toml last changed.
install() {
    local stamp=".venv/.installed-${1:-base}"
    [ "$stamp" -nt pyproject.toml ] || {
        quietly "${1:-speedtune and torch}" .venv/bin/python -m pip install -q -e ".${1:+[$1]}" && touch "$stamp"
    }
}

optional() {
    install "$1" || echo "Going on without $1, which could not be installed here." >&2
}

has_ffcv_headers() {
    pkg-config --exists opencv4 libturbojpeg 2>/dev/null && command -v g++ >/dev/null
}

has_browser() {
    [ -n "${CHROMIUM:-}" ] || [ -n "$(type -P chromium chromium-browser google-chrome)" ]
}

has_postgres() {
    command -v initdb >/dev/null || compgen -G "/usr/lib/postgresql/*/bin/initdb" >/dev/null
}

has_minio() {
    command -v minio >/dev/null || [ -x .venv/minio/bin/minio ]
}

install_minio() {
    command -v micromamba >/dev/null && quietly MinIO micromamba create -qy -p "$PWD/.venv/minio" -c conda-forge minio-server
}

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
[ -e .venv/.installed-base ] || echo "Installing into .venv. The first time takes several minutes." >&2
install ""
for extra in deeplake dali squirrel litdata spdl tensorstore tables s3 postgres; do
    optional "$extra"
done
# shellcheck disable=SC2086
if has_ffcv_headers || system_install FFCV $FFCV_PACKAGES; then
    optional ffcv
fi

if [ "${1:-}" = test ]; then
    install dev
    has_browser || system_install "the browser tests" chromium || true
    command -v ffmpeg >/dev/null || system_install "the tests of torchcodec" ffmpeg || true
    has_postgres || system_install "the PostgreSQL tests" postgresql || true
    has_minio || install_minio || echo "Going on without the S3 tests. They need minio on PATH, or micromamba." >&2
fi
