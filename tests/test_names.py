import ast
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "cookoff"


def test_class_names_are_unique():
    locations = defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                locations[node.name].append(f"{path.relative_to(SOURCE)}:{node.lineno}")
    assert "Model" in locations
    assert {name: paths for name, paths in locations.items() if len(paths) > 1} == {}
