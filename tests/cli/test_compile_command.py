from pathlib import Path

from cookoff.features.preprocessor import scale_in_place


def test_compile_prints_the_cache_location_or_fails_without_one(cli, monkeypatch):
    compiled = []
    monkeypatch.setattr("compileall.compile_file", lambda path, **_: compiled.append(Path(path)))
    result = cli("compile")
    assert result.code == 0
    assert any(Path(result.out.split(" under ")[1].rstrip(".\n")).rglob("encoder.*.nbc"))
    assert {"polars", "numba", "cli"} <= {path.parent.name for path in compiled}

    monkeypatch.setattr(scale_in_place._cache, "_directories", [Path("absent")])
    assert "NUMBA_CACHE_DIR" in cli("compile").error
