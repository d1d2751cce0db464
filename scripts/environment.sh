# Sourced by the other scripts: `use_environment EXTRAS` makes or updates .venv and puts it on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local venv="${LINREG_VENV:-$root/.venv}" torch="${TORCH:-2.13.0}"
    local stamp="$venv/installed-$torch$1.toml"
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $venv ..." >&2
        "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet "torch==$torch" >&2
        "$venv/bin/python" -m pip install --quiet --editable "$root$1" >&2
        cp "$root/pyproject.toml" "$stamp"
    fi
    PATH="$venv/bin:$PATH"
}
