"""Check the MLflow recipe of the manual, on a local store."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runner import PROJECT_DIRECTORY, Options, Rows


def measure_mlflow(options: Options) -> Rows:
    """Largest change of a prediction in a new environment built by MLflow. Needs pip and uv."""
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    page = (PROJECT_DIRECTORY / "docs" / "deployment.md").read_text("utf-8")
    blocks = re.findall(r"^```py\w*\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    namespace: dict[str, Any] = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels"]
        subprocess.run([*build, PROJECT_DIRECTORY], check=True)
        for block in (blocks[0], next(block for block in blocks if "import mlflow" in block)):
            exec(block, namespace)
        Path("model.cookoff").unlink()  # Only the store's copies remain.
        shutil.rmtree("wheels")
        X, uri = namespace["X"], namespace["logged"].model_uri
        predict = namespace["mlflow"].models.predict
        predict(uri, X.to_pandas(), output_path="predictions.json", env_manager="uv")
        predictions = json.loads(Path("predictions.json").read_bytes())["predictions"]
    yield "houses", {"max change": np.abs(predictions - namespace["model"].predict(X)).max()}
