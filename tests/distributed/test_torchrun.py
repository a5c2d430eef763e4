"""Under the real launcher: restarts, preemption, two nodes, and the command line."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import EVTRAIN, ROOT, curve, script
from ranks import STRATEGIES, on_ranks, the_same

import evtrain as ev

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TWO_HERE = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
LAUNCH_S = 150

PROGRAM = """
    import os, signal, sys
    from job import Job
    from kit import at_step
    import evtrain as ev

    strategy, mishap = sys.argv[1:]
    saves = ev.Checkpoint(every_n_steps=2)
    job = Job("plain", "run", strategy=strategy, checkpoint=saves, logger=True)

    def meet_mishap():
        if os.environ["RANK"] == "1" and not os.path.exists("met"):
            open("met", "w").close()
            os.kill(*{"kill": (os.getpid(), 9), "preempt": (os.getppid(), 15)}[mishap])
            if mishap == "preempt":
                while ev.current_run().session.signals.received is None:
                    pass

    if mishap != "none":
        at_step(job.trainer, 7, meet_mishap)
    job.trainer.on(ev.BeforeTrain)(lambda event: print("from step", event.step, flush=True))
    job.fit(resume="auto")
"""


def launcher(command, *arguments, interface="lo"):
    program = script(PROGRAM)
    environment = {**program["env"], "GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *arguments], env=environment, **output)


def outcome(process):
    with process:
        try:
            out, err = process.communicate(timeout=LAUNCH_S)
        finally:
            process.send_signal(signal.SIGTERM)  # it ends its ranks
    return process.returncode, out, err


def assert_as_unbroken(strategy):
    def unbroken(rank):
        from job import Job

        return Job("plain", "whole", strategy=strategy, logger=True).fit().result.step

    assert the_same(on_ranks(2, unbroken)) == 15
    torch.testing.assert_close(ev.load_weights("run"), ev.load_weights("whole"), rtol=0, atol=0)
    assert curve("run", "train/loss") == curve("whole", "train/loss")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_rank_is_restarted_and_the_weights_equal_an_unbroken_runs(strategy):
    code, out, err = outcome(launcher(TWO_HERE, "--max-restarts=1", "program.py", strategy, "kill"))
    assert code == 0, err
    assert re.fullmatch(r"from step 0\nfrom step [56]\n", out)
    assert "RankError: Rank 1 gives no answer" in err
    assert_as_unbroken(strategy)


def test_sigterm_to_the_launcher_saves_the_job():
    code, _, err = outcome(launcher(TWO_HERE, "program.py", "ddp", "preempt"))
    (saved,) = Path("run/checkpoints").iterdir()
    manifest = json.loads((saved / "manifest.json").read_text())
    assert (code != 0, manifest["step"], manifest["world_size"]) == (True, 8, 2), err


@pytest.fixture
def nodes():
    """Two network namespaces, joined by a cable and to nothing else."""
    names = [f"evtrain-{os.getpid()}-{node}" for node in (0, 1)]

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True)

    with contextlib.ExitStack() as undo:
        try:
            for name in names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
            ends = ["cable", "netns", names[0], "type", "veth", "peer", "cable", "netns", names[1]]
            ip("link", "add", *ends)
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("network namespaces need iproute2 and root")
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{node + 1}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield [[shutil.which("ip"), "netns", "exec", name] for name in names]


def test_two_nodes_train_as_one_does(nodes):
    meeting = "--nnodes=2", "--master-addr=10.77.0.1", "--master-port=29500"
    arguments = "program.py", "fsdp2", "none"
    launchers = [
        launcher(
            [*enter, *TORCHRUN, *meeting, f"--node-rank={node}"], *arguments, interface="cable"
        )
        for node, enter in enumerate(nodes)
    ]
    outcomes = [outcome(each) for each in launchers]
    assert [each[:2] for each in outcomes] == [(0, "from step 0\n"), (0, "")], outcomes
    assert_as_unbroken("fsdp2")


def test_the_command_line_speaks_once_for_the_job():
    arguments = "fit", ROOT / "examples/digits.yaml", "max_epochs=1"
    code, out, err = outcome(launcher(TWO_HERE, "--no-python", EVTRAIN, *arguments))
    assert code == 0, err
    assert (out.count("Finished at step"), out.count("val/acc ")) == (1, 1)
    assert [path.name for path in Path("runs").glob("*/config*")] == ["config.yaml"]


def test_the_benchmark_runs_and_its_contenders_agree_on_the_weights():
    arguments = "--steps=3", "--rounds=1", "--without-lightning"
    code, out, err = outcome(launcher(TWO_HERE, ROOT / "benchmarks/two_ranks.py", *arguments))
    assert code == 0, err
    assert re.search(r"^  evtrain .* 1\.00$.*a meeting", out, re.MULTILINE | re.DOTALL)
