"""A fingerprint follows what a user's code does, and not how it is written."""

import ast
import dataclasses
import importlib
import linecache
import subprocess
import sys
import uuid

import pytest

from cookoff.search.fingerprint import compute_fingerprint

COMPACT = """
import numpy as np
def f(y, p, scale=2):
    def clip(v): return np.minimum(v, 9)
    a = y - p; b = a * a
    try:
        for i in (1, 2):
            if i in {1, 3}: b = b + a
    except ValueError: pass
    return clip(b).mean() * scale
"""
DOCUMENTED = '''
import numpy as np

def unrelated():
    return 1


def f(
    y: np.ndarray,
    p: np.ndarray,
    scale: float = 2,
) -> float:
    """Return the loss."""

    def clip(v):
        """Limit outliers."""
        return np.minimum(v, 9)

    # The residuals.
    a = (
        y
        - p
    )
    b = a * a
    try:
        for i in (1, 2):
            if i in {1, 3}:
                b = b + a
    except ValueError:
        pass
    return clip(b).mean() * scale
'''
#: Sources that define `f`, and whose behaviour depends on the digit that replaces `@N`.
TEMPLATES = {
    "constant": "def f(y):\n @DOC\n return y + @N",
    "string": "def f(y):\n @DOC\n return y['@N']",
    "default": "def f(y, *, power=@N):\n @DOC\n return y ** power",
    "nested": "def f(y):\n def g():\n  @DOC\n  return @N\n return g()",
    "helper": "def g():\n @DOC\n return @N\nf = lambda y: g()",
    "closure": "def make(n):\n def f(y):\n  @DOC\n  return n\n return f\nf = make(@N)",
    "lambdas on one line": "f = [lambda y: y + 1, lambda y: y - 1][@N]",
    "redefinition": "def g(): return 1\nold = g\ndef g(): return 2\nf = [old, g][@N]",
    "method": "class A:\n @DOC\n def m(self):\n  @DOC\n  return @N\nf = A().m",
    "class attribute": "class A:\n @DOC\n n = @N\n def __call__(self): return self.n\nf = A()",
    "global of a method": "N = @N\nclass A:\n def __call__(self): return N\nf = A()",
    "static method": "class A:\n @staticmethod\n def m():\n  @DOC\n  return @N\nf = A()",
    "property": "class A:\n @property\n def n(self):\n  @DOC\n  return @N\nf = A()",
    "dataclass": "from dataclasses import dataclass\n@dataclass(slots=True)\n"
    "class A:\n @DOC\n n: int = @N\nf = lambda y: A().n",
    "named partial": "from functools import *\ndef g(n):\n @DOC\n return n\n"
    "f = update_wrapper(partial(g, @N), g)",
    "wraps a library function": "import functools, statistics\n"
    "@functools.wraps(statistics.mean)\ndef f(y):\n @DOC\n return @N",
    "library decorator": "import numpy\n@numpy.errstate(all='ignore')\n"
    "def f(y):\n @DOC\n return @N",
    "cache": "import functools\n@functools.cache\ndef f(y):\n @DOC\n return @N",
    "decorator class": "import functools\nclass A:\n def __init__(self, g):\n"
    "  functools.update_wrapper(self, g).n = @N\n@A\ndef f(y):\n @DOC\n return y",
    "scorer": "from sklearn.metrics import make_scorer\ndef g(y, p):\n @DOC\n return @N\n"
    "f = make_scorer(g)",
    "estimator": "from sklearn.linear_model import Ridge\nclass A(Ridge):\n @DOC\n"
    " def predict(self, X, offset=@N): return offset\nf = A()",
}


def define_function(source, filename="<string>"):
    namespace = {}
    exec(compile(source, str(filename), "exec"), namespace)
    return namespace["f"]


@pytest.fixture(params=["file", "exec"])
def hash_source(request, tmp_path):
    """Return a function that gives the fingerprint of the `f` that a source defines."""

    def compute_hash(source):
        if request.param == "exec":
            return compute_fingerprint(define_function(source))
        path = tmp_path / f"{uuid.uuid4().hex}.py"
        path.write_text(source)
        return compute_fingerprint(define_function(source, path))

    return compute_hash


def test_comments_docstrings_annotations_and_formatting_are_ignored(hash_source):
    assert hash_source(COMPACT) == hash_source(DOCUMENTED)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_behaviour_changes_the_fingerprint_and_docstring_does_not(hash_source, template):
    original, documented, changed = (
        hash_source(template.replace("@N", digit).replace("@DOC", docstring))
        for digit, docstring in [("0", ""), ("0", "'Text.'"), ("1", "")]
    )
    assert original == documented != changed


@pytest.mark.parametrize(
    "bodies",
    [
        ("return y - p", "return p - y"),
        ("return y < p", "return y <= p"),
        ("return 1", "return 1.0"),
        ("return 0", "return False"),
        ("return y.real", "return y.imag"),
        ("return y.m", "return y.m()"),
        ("return y(p, a=1)", "return y(p, b=1)"),
        ("return y(*p)", "return y(**p)"),
        ("return f'{y!r}'", "return f'{y!s}'"),
        ("if y:\n  y()\n  p()", "if y:\n  y()\n p()"),
        ("try:\n  y()\n  p()\n except E: pass", "y()\n try: p()\n except E: pass"),
        ("match y:\n  case None: p()", "match y:\n  case False: p()"),
    ],
)
def test_similar_bodies_differ(hash_source, bodies):
    first, second = (hash_source(f"def f(y, p):\n {body}") for body in bodies)
    assert first != second


def test_source_that_was_edited_after_the_import_is_ignored(tmp_path):
    path = tmp_path / "metric.py"
    path.write_text("def f(y): return y + 1")
    outdated = define_function(path.read_text(), path)
    expected = compute_fingerprint(outdated)
    path.write_text("# A comment.\n\ndef f(y): return y + 1")
    assert compute_fingerprint(outdated) == expected
    path.write_text("def f(y): return y + 20")
    assert compute_fingerprint(outdated) != compute_fingerprint(
        define_function(path.read_text(), path)
    )


def test_function_read_as_an_attribute_of_a_user_module_is_hashed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    fingerprints = []
    for source in ("def loss(): return 1", "def loss(): return 1\nx = 2", "def loss(): return 20"):
        (tmp_path / "user_losses.py").write_text(source)
        importlib.invalidate_caches()
        metric = define_function("lazy import user_losses\nf = lambda: user_losses.loss()")
        fingerprints.append(compute_fingerprint(metric))
        del sys.modules["user_losses"]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_fingerprint_of_source_is_the_same_on_every_python(tmp_path, monkeypatch):
    """Journals store this value. A script, `python -c` and a notebook cell all have source."""
    expected = "30cb2bc9ac3f8becbc7e2d72940a80aa"
    (tmp_path / "script.py").write_text(COMPACT)
    assert compute_fingerprint(define_function(COMPACT, tmp_path / "script.py")) == expected

    program = (
        f"{COMPACT}from cookoff.search.fingerprint import compute_fingerprint\n"
        "print(compute_fingerprint(f))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == expected

    # IPython registers a cell in linecache, and compiles its statements one by one.
    namespace, lines = {}, COMPACT.splitlines(keepends=True)
    monkeypatch.setitem(linecache.cache, "<cell>", (len(COMPACT), None, lines, "<cell>"))
    for statement in ast.parse(COMPACT).body:
        exec(compile(ast.Module([statement]), "<cell>", "exec"), namespace)
    assert compute_fingerprint(namespace["f"]) == expected


def test_generated_methods_are_ignored():
    def define_class(**options):
        return dataclasses.make_dataclass("A", [("n", int, 1)], **options)

    assert compute_fingerprint(define_class()) == compute_fingerprint(
        define_class(order=True, repr=False)
    )
