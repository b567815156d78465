"""Runs as each simulated process starts. It only arranges for layer 3 to follow `import torch`."""

import os
import sys

_WRAPPED_NAMESPACES = {"torch": "aten", "torchvision": "torchvision"}


class _ArithmeticInstaller:
    """A finder that lets the others find a framework, then extends its loader."""

    def find_spec(self, name, path=None, target=None):
        if name not in _WRAPPED_NAMESPACES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                break
        else:
            return None
        run_module = spec.loader.exec_module

        def run_module_then_install(module):
            run_module(module)
            if sys.modules["torch"].version.cuda is not None:
                from cudasim.arithmetic import install

                install(_WRAPPED_NAMESPACES[name])

        spec.loader.exec_module = run_module_then_install
        return spec


def _run_hidden_sitecustomize():
    """Python runs only the first sitecustomize on its path, and this one may hide another."""
    from importlib.machinery import PathFinder

    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in later if entry != here])
    if spec is not None:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if os.environ.get("CUDASIM_ARITHMETIC") == "1":
    sys.meta_path.insert(0, _ArithmeticInstaller())
_run_hidden_sitecustomize()
