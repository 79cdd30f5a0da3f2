"""Triton kernels, each beside the plain PyTorch twin that serves the CPU and checks it in tests."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

_checkout = Path(__file__).resolve().parent.parent

# In a checkout this folder hides the `kernels` package that transformers imports. So it takes that
# package in: both then work under the one name, whichever is imported first.
_hidden = PathFinder.find_spec("kernels", [p for p in sys.path if Path(p).resolve() != _checkout])
if __name__ == "kernels" and _hidden and _hidden.loader and _hidden.submodule_search_locations:
    __path__.extend(_hidden.submodule_search_locations)
    _hidden.loader.exec_module(sys.modules[__name__])
