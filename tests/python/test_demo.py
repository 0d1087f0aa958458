"""The examples, as they run without a network."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_falls_back_to_a_generated_model_and_trains_it(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, DEMO],
        env=offline,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "Using a generated gpt-oss" in result.stdout
    assert "The loss fell" in result.stdout
    assert (tmp_path / "build" / "demo-adapter" / "adapter_model.safetensors").exists()


def test_hyper_connections_train(capsys):
    runpy.run_path(DEMO.with_name("hyper_connections.py"), run_name="__main__")
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 20
