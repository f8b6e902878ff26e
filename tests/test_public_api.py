import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import cookoff

API_PAGE = Path(__file__).parents[1] / "docs" / "api.md"
REFERENCE_NAMES = re.findall(r"~(cookoff[\w.]+)", API_PAGE.read_text("utf-8"))


def list_public_objects():
    objects = {name: pkgutil.resolve_name(name) for name in REFERENCE_NAMES}
    for name, owner in list(objects.items()):
        for attribute, member in inspect.getmembers_static(owner) if inspect.isclass(owner) else ():
            member = getattr(member, "__func__", member)
            is_method = inspect.isfunction(member) and member.__module__.startswith("cookoff")
            is_field = attribute in getattr(owner, "__dataclass_fields__", ())
            if is_method and not is_field and not attribute.startswith("_"):
                objects[f"{name}.{attribute}"] = getattr(owner, attribute)
    return objects


PUBLIC_OBJECTS = list_public_objects()


def test_dir_lists_only_public_names():
    assert dir(cookoff) == sorted([*cookoff.__all__, "__version__"])
    assert dir(cookoff.plots) == sorted(cookoff.plots.__all__)


def test_reference_lists_every_public_name():
    names = [*cookoff.__all__, *(f"plots.{name}" for name in cookoff.plots.__all__)]
    assert {f"cookoff.{name}" for name in names} - {*REFERENCE_NAMES} == {"cookoff.plots"}


def find_docstring_errors(documented):
    if not (text := inspect.getdoc(documented)):
        return ["no docstring"]
    if inspect.isclass(documented) and issubclass(documented, Exception):
        return []
    sections, signature = NumpyDocString(text), inspect.signature(documented, eval_str=False)
    entries = sections["Parameters"] + sections["Attributes"] * inspect.isclass(documented)
    described = {name.strip("\\* ") for entry in entries for name in entry.name.split(",")}
    is_protocol = getattr(documented, "_is_protocol", False)
    errors = [] if is_protocol else sorted({*signature.parameters} - described - {"self"})
    has_result = not inspect.isclass(documented) and signature.return_annotation is not None
    return errors + ["Returns"] * (has_result and not (sections["Returns"] or sections["Yields"]))


def test_public_docstrings_describe_parameters_and_results():
    errors = {name: find_docstring_errors(value) for name, value in PUBLIC_OBJECTS.items()}
    assert {name: missing for name, missing in errors.items() if missing} == {}


EXAMPLES = {
    value.__doc__: name for name, value in PUBLIC_OBJECTS.items() if ">>>" in (value.__doc__ or "")
}


@pytest.mark.parametrize("docstring", EXAMPLES, ids=EXAMPLES.values())
def test_docstring_example_runs(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring, {}, EXAMPLES[docstring], None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.DocTestRunner(optionflags=flags).run(example).failed == 0


@pytest.mark.parametrize("model_class", ["Model", "MultiTargetModel"])
def test_estimator_has_the_prediction_methods_of_its_model(model_class):
    names = "predict predict_interval predict_with_interval predict_quantiles interval_levels"
    for name in [*names.split(), "explain", "evaluate", "importance", "report", "save"]:
        expected = inspect.signature(getattr(getattr(cookoff, model_class), name))
        assert inspect.signature(getattr(cookoff.AutoRegressor, name)) == expected
