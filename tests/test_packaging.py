import os
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.tiny import ROOT


@pytest.mark.slow
def test_the_wheel_trains_from_its_bundled_configs_in_a_new_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/lit-dlm"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel], check=True)
    # The libraries are borrowed, which saves gigabytes. The link to the checkout beside them is not followed.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def output(*words):
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    homes = "import lit_dlm, lit_dlm_kernels; print(lit_dlm.__file__, lit_dlm_kernels.__file__)"
    assert output(python, "-c", homes).count(str(packages)) == 2
    settings = ["--model.backbone", "builtin:qwen3", "--trainer.max_steps", "2"]
    said = output(command, "fit", "--config", "tiny/block_dlm", *settings)
    assert f"Next: {command} " in said  # the whole path, as it is not on PATH
    assert "warn" not in said.lower()
    assert "TPF" in output(command, "generate", "runs/tiny-block_dlm", "Ann has 7 pens", "--max_new_tokens", "4")
    bundled = {path.relative_to(packages / "lit_dlm") for path in packages.glob("lit_dlm/configs/**/*.yaml")}
    assert bundled == {path.relative_to(ROOT) for path in ROOT.glob("configs/**/*.yaml")}
    sources = {path.name for path in ROOT.glob("kernels/lit_dlm_kernels/cpu/*.[ch]")}
    assert {path.name for path in packages.glob("lit_dlm_kernels/cpu/*.[ch]")} == sources
