"""The tree keeps the shape that docs/internals/architecture.md describes.

import-linter holds the Python layers, in tools/lint.
"""

import ast
import re

from cudadbg import _core
from cudadbg._catalog import error_codes
from support import ROOT

PACKAGE, CSRC = ROOT / "cudadbg", ROOT / "csrc"
C_LAYERS = ["os", "kernels", "python", "gpu", "arrays", "recorder", "checks", "reports"]
C_LAYERS += ["guards", "trace", "csrc"]


def python_files_with(pattern):
    paths = (path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text(), re.M))
    return {str(path.relative_to(PACKAGE)) for path in paths}


def test_few_files_are_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8
    assert len(list(CSRC.glob("*.c"))) <= 2


def test_c_includes_only_go_down():
    includes = [
        (path.parent.name, folder)
        for path in CSRC.rglob("*.[ch]")
        for folder in re.findall(r'^#include "(\w+)/', path.read_text(), re.M)
    ]
    assert includes
    assert [(a, b) for a, b in includes if C_LAYERS.index(a) <= C_LAYERS.index(b)] == []


def test_a_packages_init_defines_nothing():
    for path in PACKAGE.glob("_*/**/__init__.py"):
        _docstring, *rest = ast.parse(path.read_text()).body
        assert all(isinstance(statement, ast.ImportFrom) for statement in rest), path


def test_a_file_that_imports_pytorch_says_so_in_its_name():
    importers = python_files_with(r"^(import|from) torch\b")
    assert importers
    assert [name for name in importers if not re.match(r"_guards/|(\w+/)+torch_", name)] == []


def test_fork_and_exit_have_one_owner_and_no_function_rebinds_a_global():
    assert python_files_with(r"register_at_fork|atexit\.register") == {"_process/lifecycle.py"}
    assert python_files_with(r"^\s+global \w") == set()
    callers = {path.name for path in CSRC.rglob("*.c") if "system_on_fork(" in path.read_text()}
    assert callers == {"system.c", "module.c"}


def test_every_error_that_kills_a_context_has_its_words():
    assert set(filter(_core.is_sticky, range(1000))) == set(error_codes.FATAL)
