"""Sphinx configuration. Build with `sphinx-build -W docs docs/_build`."""

from importlib.metadata import version as get_version

project = "cookoff"
release = get_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
templates_path = ["templates"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"  # The docstrings give each type.
napoleon_google_docstring = False
napoleon_use_ivar = True
