"""Publishers' config.json files, from the folder that TEST_MODEL_CONFIGS names.

One is accepted if tests/parity covers its family and weight format, and else refused by name.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import checkpoints
from harness import run_gannet

FOLDER = os.environ.get("TEST_MODEL_CONFIGS")
PATHS = sorted(Path(FOLDER).glob("*.json")) if FOLDER else []
pytestmark = pytest.mark.skipif(not FOLDER, reason="TEST_MODEL_CONFIGS names no folder of published configs")

FAMILIES = {case.config["model_type"] for case in checkpoints.CASES.values()}


def weight_format(settings):
    groups = settings.get("config_groups", {}).values()
    types = frozenset((group["weights"]["type"], group["weights"]["num_bits"]) for group in groups)
    return settings.get("quant_method"), types


FORMATS = {weight_format(form.config) for form in checkpoints.FP8_FORMATS.values()}


@pytest.mark.parametrize("path", PATHS or [None], ids=lambda path: path and path.stem)
def test_a_config_is_accepted_or_refused_by_name(path, tmp_path):
    assert path, f"{FOLDER} holds no .json file"
    config = json.loads(path.read_bytes())
    causes = [] if config["model_type"] in FAMILIES else [config["model_type"]]
    settings = config.get("quantization_config")
    if settings and weight_format(settings) not in FORMATS:
        causes.append("quantization_config")

    shutil.copy(path, tmp_path / "config.json")
    checkpoints.write_tokenizer(tmp_path)
    done = run_gannet("--model", tmp_path, "--port", 0, "--device", "cpu")
    assert done.returncode == 1, done.stderr
    (error,) = [line for line in done.stderr.splitlines() if " error: " in line]
    error = error.replace(str(tmp_path), "")
    if causes:
        assert "config.json" in error and any(cause in error for cause in causes), error
    else:
        # The weights are looked for only once the config has been accepted.
        assert "model.safetensors" in error and "config.json" not in error, error
