# Sourced by the scripts here, from the repository's root.

# Makes and activates .venv, or $CUDADBG_VENV. It gets what pyproject.toml needs to build and to
# run, and the requirements files that are named. pip runs only when one of those has changed.
use_environment() {
    local venv=${CUDADBG_VENV:-$PWD/.venv} file
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
    mkdir -p build
    for file in "$@"; do
        python - "$file" > "build/$file" <<'PYTHON'
import pathlib, sys, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
print(*project["build-system"]["requires"], *project["project"]["dependencies"], sep="\n")
print(pathlib.Path(sys.argv[1]).read_text())
PYTHON
        if ! cmp -s "build/$file" "$venv/installed-$file"; then
            echo "Installing $file into $venv"
            python -m pip install --quiet --disable-pip-version-check -r "build/$file"
            cp "build/$file" "$venv/installed-$file"
        fi
    done
}
