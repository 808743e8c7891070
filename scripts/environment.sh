# Shared by the other scripts: makes .venv, installs the project in it, and puts it on PATH.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -n ${FRAMEWORK_TEST_OLDEST:-} ]]; then
  VENV=$ROOT/.venv-oldest
  PINS=($(sed -nE 's/^ *"(torch|transformers)>=([0-9.]+).*/\1==\2/p' "$ROOT/pyproject.toml"))
else
  VENV=$ROOT/.venv
  # Pinned for a repeatable set-up; pyproject.toml has the range that works.
  PINS=(torch==2.13.0)
fi
export PATH=$VENV/bin:$PATH

# install_project [extra]. Python edits take effect at once; a change to anything else reinstalls.
install_project() {
  local stamp=$VENV/installed-${1:-base} fingerprint
  fingerprint=$(cd "$ROOT" && find pyproject.toml CMakeLists.txt scripts/environment.sh \
    backends/framework_native/kernels/csrc -type f | sort | xargs cat | cksum)
  [[ -f $stamp && $(cat "$stamp") == "$fingerprint" ]] && return
  echo "Installing into $VENV; this compiles the kernels and takes a few minutes." >&2
  [[ -x $VENV/bin/python ]] || "${PYTHON:-python3}" -m venv "$VENV"
  python -m pip install --quiet "${PINS[@]}" --editable "$ROOT${1:+[$1]}" >&2
  rm -f "$VENV"/installed-*
  echo "$fingerprint" | tee "$VENV/installed-base" >"$stamp"
  [[ ${1:-} != dev ]] || cp "$stamp" "$VENV/installed-gpu"  # dev includes it
}
