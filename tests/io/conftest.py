import pytest


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a file, and returns its path."""

    def write(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a file of a few kilobytes be read in batches, like a large file."""
    monkeypatch.setattr("cookoff.io.sources.BLOCK_BYTES", 1000)
    monkeypatch.setattr("cookoff.io.sources.HEAD_BYTES", 2000)
