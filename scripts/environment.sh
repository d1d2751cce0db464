# Sourced by the other scripts: `use_environment EXTRAS` makes or updates .venv and puts it on PATH.
# LINREG_VENV names another folder, and TORCH another version, or "newest".
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local venv="${LINREG_VENV:-$root/.venv}" torch="${TORCH:-2.13.0}"
    local stamp="$venv/installed-$torch$1.toml"
    # Python compiles what it imports, which is a small part of what is installed.
    local install=("$venv/bin/python" -m pip install --quiet --no-compile)
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $venv ..." >&2
        "${PYTHON:-python3}" -m venv "$venv"
        [[ $torch == newest ]] || "${install[@]}" "torch==$torch" >&2
        "${install[@]}" --editable "$root$1" >&2
        cp "$root/pyproject.toml" "$stamp"
    fi
    [[ $torch != newest ]] || "${install[@]}" --upgrade torch >&2
    PATH="$venv/bin:$PATH"
}
