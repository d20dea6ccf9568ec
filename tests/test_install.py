import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs the committed tree")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_generates_outside_the_checkout(source, tiny, tmp_path):
    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            list(map(str, command)), cwd=tmp_path, env=environment, check=True, capture_output=True
        ).stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")  # through the source distribution
        (package,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", package)
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"tritium", "bin"}
    answer = run(
        tmp_path / "site" / "bin" / "tritium", "generate", "--model", tiny, "--no-chat", "--device", "cpu", "hi"
    )
    code = (
        "import tritium; from tritium.perf.bench.workloads import with_model;"
        "assert '/site/' in with_model({}, 'tiny')['model_path'];"
        f"print(tritium.Engine({tiny!r}, device='cpu').generate('hi')['text'])"
    )
    assert run(sys.executable, "-c", code) == answer
