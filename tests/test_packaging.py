import os
import subprocess
import sys
import zipfile

import pytest

import lit_dlm
from tests.tiny import ROOT


def test_every_public_name_resolves():
    assert [getattr(lit_dlm, name).__name__ for name in lit_dlm.__all__] == lit_dlm.__all__


@pytest.mark.slow
def test_the_wheel_trains_from_its_bundled_configs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = (
        "import lit_dlm.cli, lit_dlm_kernels; print(lit_dlm.__file__, lit_dlm_kernels.__file__)\n"
        "lit_dlm.cli.main('fit --config tiny/autoregressive --trainer.max_steps 2'.split())"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.count(str(tmp_path / "site")) == 2
    assert (tmp_path / "runs/tiny-autoregressive/model/model.safetensors").is_file()
