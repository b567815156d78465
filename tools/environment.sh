# shellcheck shell=bash
# Sourced by the scripts here, from the repository's root.

# project_requirements PYTHON: prints what pyproject.toml needs to build and to run.
project_requirements() {
    "$1" - <<'PYTHON'
import pathlib, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
print(*project["build-system"]["requires"], *project["project"]["dependencies"], sep="\n")
PYTHON
}

# Makes and activates .venv, or $CUDADBG_VENV. It gets what pyproject.toml needs to build and to
# run, and the requirements files that are named. pip runs only when one of those has changed.
use_environment() {
    local venv=${CUDADBG_VENV:-$PWD/.venv} file
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
    mkdir -p build
    for file in "$@"; do
        { project_requirements python; cat "$file"; } > "build/$file"
        if ! cmp -s "build/$file" "$venv/installed-$file"; then
            echo "Installing $file into $venv"
            python -m pip install --quiet --disable-pip-version-check -r "build/$file"
            cp "build/$file" "$venv/installed-$file"
        fi
    done
}

# Prints the path of a Python of this version: the one on PATH, or else one from conda-forge.
find_python() {
    local version=$1 prefix=$PWD/build/pythons/$1
    if "python$version" -c 'import sys, ensurepip; print(sys.executable)' 2>/dev/null; then
        return
    fi
    if [ ! -x "$prefix/bin/python" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "Python $version is needed: put python$version or micromamba on PATH." >&2
            return 1
        fi
        micromamba create --quiet --yes --prefix "$prefix" -c conda-forge "python=$version" pip >&2
    fi
    echo "$prefix/bin/python"
}

# files_marked MARKER: sets `files` to the test files that use it. Importing the others takes time,
# and packages that this Python may lack.
files_marked() {
    mapfile -t files < <(grep -rlw --include='test_*.py' "pytest.mark.$1" "$PWD/tests" | sort)
}

# test_build_in FOLDER MARKER LEFT_OUT [PYTEST ARGS]: builds into FOLDER, leaving the checkout's own
# build alone, and runs the marked tests on that build and the simulated GPU. LEFT_OUT is a marker
# expression. $BEFORE_PYTHON is a command to run the tests through.
test_build_in() {
    local folder=$PWD/$1 root=$PWD marker=$2 left_out=$3 files before
    shift 3
    files_marked "$marker"
    read -ra before <<<"${BEFORE_PYTHON:-}"
    CUDADBG_WERROR=1 python setup.py --quiet build --build-base "$folder" --build-lib "$folder/lib"
    python tests/sim/run.py -c pass
    env --chdir="$folder/lib" CUDADBG_REQUIRE_SIMULATOR=1 OMP_NUM_THREADS=1 "${before[@]}" \
        python "$root/tests/sim/run.py" -m pytest --quiet -p no:cacheprovider \
        --override-ini=pythonpath=tests -m "$marker and not ($left_out)" "$@" "${files[@]}"
}
