import ast
import graphlib
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"

PROGRAM = """
import importlib, inspect, pkgutil, sys

optional = ["dask", "distributed", "hyperopt", "IPython", "optuna", "pandas", "pyarrow"]
sys.modules |= dict.fromkeys(optional)
import cookoff

for module in pkgutil.walk_packages(cookoff.__path__, "cookoff."):
    if not module.name.endswith(("__main__", "search.cluster", "search.adaptive")):
        inspect.getmembers(importlib.import_module(module.name))
inspect.getmembers(cookoff)
"""


def test_every_lazy_name_resolves_without_the_optional_packages():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def find_imported_modules(path, module_names):
    """Include lazy imports and those inside functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in module_names else node.module


def test_modules_have_no_import_cycle():
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    graph = {name: {*find_imported_modules(path, paths)} & {*paths} for name, path in paths.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(paths)
