# shellcheck shell=bash
# Sourced by the scripts in ci/. It moves to the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Toolchains and the Wine prefix. The path must be ASCII, with no spaces, and must not move.
export WINDLASS_CI=${WINDLASS_CI:-$HOME/.cache/windlass-ci}
export PIP_DISABLE_PIP_VERSION_CHECK=1
# Bytecode is made at the first import and kept: the tests start hundreds of Pythons, and import a
# small part of what is installed.
unset PYTHONDONTWRITEBYTECODE
# Idle threads of numpy and torch spin, on cores that other tests need.
export OMP_NUM_THREADS=1
# shellcheck disable=SC2034
WINE_DEBS=(wine wine64 clang-19 lld-19)

fail() {
  echo "$*" >&2
  exit 1
}

# Installs those of the Debian packages that are missing.
need_debs() {
  local sudo=()
  [ "$(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed)" != $# ] || return 0
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends \
    "$@" >/dev/null
}

# once NAME COMMAND...: runs the command that fills $WINDLASS_CI/NAME, unless it already has.
once() {
  local folder=$WINDLASS_CI/$1
  [ "$(cat "$folder.done" 2>/dev/null)" != "${*:2}" ] || return 0
  rm -rf "$folder" "$folder.done"
  mkdir -p "$WINDLASS_CI"
  "${@:2}"
  echo "${*:2}" >"$folder.done"
}

# conda_env NAME PACKAGE...: makes $WINDLASS_CI/NAME from conda-forge.
conda_env() {
  command -v micromamba >/dev/null || fail "micromamba is needed and is not on PATH."
  micromamba create -qy -r "$WINDLASS_CI/mamba" -p "$WINDLASS_CI/$1" --override-channels \
    -c conda-forge "${@:2}"
}

# The oldest Python that takes the abi3 wheels. It builds both, and tests the Linux one.
need_abi3_python() {
  once python3.12 conda_env python3.12 python=3.12 pip
  export ABI3_PYTHON=$WINDLASS_CI/python3.12/bin/python
}

need_linters() {
  once linters conda_env linters actionlint shellcheck
  PATH=$WINDLASS_CI/linters/bin:$PATH
}
