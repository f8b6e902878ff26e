"""A library whose private API is imported has an upper version bound."""

import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
PRIVATE_NAME = re.compile(r"\._|^numba\.core|^joblib\.(externals|hashing)")
DISTRIBUTIONS = {"sklearn": "scikit-learn"}


def iterate_imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_exactly_the_libraries_with_private_imports_are_capped():
    names = {name for path in ROOT.glob("src/**/*.py") for name in iterate_imported_names(path)}
    packages = {name.partition(".")[0] for name in names if PRIVATE_NAME.search(name)} - {"cookoff"}
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    capped = {requirement.partition(">")[0] for requirement in requirements if "<" in requirement}
    assert capped == {DISTRIBUTIONS.get(package, package) for package in packages}
