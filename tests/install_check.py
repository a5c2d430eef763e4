"""`make install-check`: installs evtrain into clean environments, and uses it there.

It takes minutes and needs a package index, so `make test` leaves it out.
"""

import argparse
import json
import re
import shlex
import subprocess
import tempfile
import tomllib
import urllib.request
import venv
from os import environ
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = "mlflow", "monitor", "s3", "wandb"
TEST_TOOLS = "hypothesis", "pyte", "pytest", "pytest-asyncio", "pytest-timeout", "torchdata"
# Those that lean on a library other than torch.
TESTS = (
    *("bus", "checkpoint/test_object_storage.py", "checkpoint/test_reading.py", "config"),
    *("journal", "metrics/test_logging.py", "monitor/test_client.py", "monitor/test_server.py"),
    *("subscribers", "test_bad_input.py", "test_events.py", "testing"),
)


class Environment:
    def __init__(self, folder, torch):
        venv.create(folder / "venv", with_pip=True)
        self.folder, self.torch = folder, torch
        # These could import the checkout, or have each process compile torch anew.
        variables = {name: x for name, x in environ.items() if not name.startswith("PYTHON")}
        path = f"{folder / 'venv/bin'}:{environ['PATH']}"
        self.options = {"cwd": folder, "env": variables | {"PATH": path}, "text": True}

    def run(self, *command, status=0):
        print("$", shlex.join(map(str, command)), flush=True)
        done = subprocess.run(command, capture_output=True, **self.options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", "--no-compile", self.torch, *requirements)

    def check_demo(self):
        assert "A sample:" in self.run("evtrain", "demo", "--steps=20")
        assert "finished" in self.run("evtrain", "runs")
        assert "verified" in self.run("evtrain", "inspect", "runs/version_0")
        assert "train/loss" in self.run("evtrain", "watch", "runs/version_0")

    def check_dashboard(self):
        command = "evtrain", "demo", "--monitor", "--epochs=1000", "--root=watched"
        with subprocess.Popen(command, stdout=subprocess.PIPE, **self.options) as demo:
            try:
                line = next(line for line in demo.stdout if line.startswith("Dashboard:"))
                file = Path(line.partition("token in ")[2].strip())
                address = json.loads(file.read_text())
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with direct.open(f"{address['url']}/?token={address['token']}", timeout=60) as page:
                    assert b"uPlot" in page.read()
                assert "applied" in self.run("evtrain", "send", file.parent, "stop")
                assert demo.wait(60) == 0
            finally:
                demo.kill()


def wheel(environment):
    """Without extras, and then with what the refusal of `--monitor` says to install."""
    environment.run("pip", "wheel", "--quiet", "--no-deps", ROOT)
    environment.install(*environment.folder.glob("evtrain-*.whl"))
    environment.check_demo()
    refusal = environment.run("evtrain", "demo", "--monitor", status=1)
    environment.run(*shlex.split(refusal.partition("Run: ")[2]))
    environment.check_dashboard()


def git(environment):
    """The last commit, not the working tree."""
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # pip 23 insists on a host
    environment.install(f"evtrain[monitor] @ {url}")
    environment.check_demo()
    environment.check_dashboard()


def lowest(environment):
    """Each library at the lowest version that pyproject.toml allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["dependencies"], *(project["optional-dependencies"][each] for each in EXTRAS)
    floors = dict(re.findall(r"([\w-]+)>=([\d.]+)", str(groups)))
    pins = [f"{name}=={version}" for name, version in floors.items() if name != "torch"]
    environment.install(f"{ROOT}[{','.join(EXTRAS)}]", *pins, *TEST_TOOLS)
    environment.check_demo()
    environment.check_dashboard()
    tests = (ROOT / "tests" / each for each in TESTS)
    # Old libraries call what their own, newer dependencies have deprecated.
    options = "-q", "--tb=short", "-pno:cacheprovider", "-Wignore::DeprecationWarning"
    print(environment.run("pytest", *options, *tests).splitlines()[-1])


if __name__ == "__main__":
    checks = {check.__name__: check for check in (wheel, git, lowest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    parser.add_argument("--torch", required=True, help="its requirement, such as torch==2.11.0")
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory(prefix="evtrain-install-") as folder:
            checks[name](Environment(Path(folder), arguments.torch))
        print(f"{name}: passed", flush=True)
