# shellcheck shell=bash
# Sourced by the scripts here, from the repository's root.

# Bytecode is made on first import and kept. Compiling all of it at install time takes minutes,
# and without it each of the tests' many processes would compile PyTorch again.
unset PYTHONDONTWRITEBYTECODE

# pip_install VENV [PIP ARGS]
pip_install() {
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "${@:2}"
}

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
# Scripts that run side by side take turns here.
use_environment() {
    local venv=${CUDADBG_VENV:-$PWD/.venv} file
    mkdir -p build
    (
        flock 9
        [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
        for file in "$@"; do
            { project_requirements "$venv/bin/python"; cat "$file"; } > "build/$file"
            if ! cmp -s "build/$file" "$venv/installed-$file"; then
                echo "Installing $file into $venv"
                pip_install "$venv" -r "build/$file"
                cp "build/$file" "$venv/installed-$file"
            fi
        done
    ) 9>build/environment.lock
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}

# Builds the extension into the checkout with warnings as errors, unless that very build is there.
build_in_place() {
    if [ "$(build_digest)" != "$(cat build/in-place.digest 2>/dev/null)" ]; then
        CUDADBG_WERROR=1 python setup.py --quiet build_ext --inplace
        build_digest >build/in-place.digest
    fi
}

# Covers the built module too, so that a build by hand with other flags is noticed.
build_digest() {
    {
        echo "$VIRTUAL_ENV ${CUDADBG_SANITIZE:-} ${CC:-} ${CFLAGS:-} ${CPPFLAGS:-} ${LDFLAGS:-}"
        find csrc setup.py pyproject.toml requirements-test.txt tools/toolkit.py cudadbg -type f \
            \( ! -path 'cudadbg/*' -o -name '*.so' \) -exec sha256sum {} + | sort
    } | sha256sum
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
