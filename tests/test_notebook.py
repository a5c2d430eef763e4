"""A session in a real Jupyter kernel."""

import re
import sys
from types import SimpleNamespace

import pytest
from jupyter_client.manager import KernelManager
from kit import WAIT_S, script

SETUP = """
import threading
from kit import *

torch.set_num_threads(1)
data, val = loader(shuffle=True), loader(8)
expected = plain_loop(network(), data, 5)
trainer = loud(classify, adam, network(), max_epochs=3)
for step in 7, 17:  # so that the interrupts land there
    at_step(trainer, step, lambda: ev.send(ev.Pause()))
trainer.on(ev.CommandApplied)(lambda event: event.command.type == "pause" and print("ready"))

@trainer.on(ev.AfterTrainEpoch)
async def report(event):
    print(f"reached {event.step}")
"""


@pytest.fixture
def cell(tmp_path):
    """Runs code, presses the interrupt button if it prints "ready", and gives what is shown."""
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=script("")["env"] | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = manager.client()

    def run(code):
        shown = SimpleNamespace(stdout="", stderr="", value=None, error=None)

        def note(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                vars(shown)[content["name"]] += content["text"]
                if "ready" in content["text"]:
                    manager.interrupt_kernel()
            elif message["msg_type"] == "execute_result":
                shown.value = content["data"]["text/plain"]
            elif message["msg_type"] == "error":
                shown.error = content["ename"]

        client.execute_interactive(code, output_hook=note, stop_on_error=False, timeout=2 * WAIT_S)
        return shown

    try:
        client.start_channels()
        client.wait_for_ready(2 * WAIT_S)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def bars(shown):
    """Where each bar stands once the notebook has followed the carriage returns."""
    assert not re.search("\x1b|Traceback|Warning", shown.stderr), shown.stderr
    lines = [line.rpartition("\r")[2] for line in shown.stderr.split("\n")]
    return re.findall(r"^Epoch (\d):.*\| (\d/\d) ", "\n".join(lines), re.MULTILINE)


def test_fit_interrupt_inspect_fit_again_and_afit(cell):
    assert cell(SETUP).error is None
    standing = "trainer.result.status, trainer.result.step, trainer.result.checkpoint.name"

    shown = cell("trainer.fit(data, val)")
    assert (shown.error, bars(shown)) == ("KeyboardInterrupt", [("0", "7/7"), ("1", "2/7")])
    assert re.search(r"\rStopping at step 7", shown.stderr)  # on a line of its own
    assert cell(standing).value == "('stopped', 7, 'step-00000007')"
    assert cell("len(trainer.hub.get_scalar('train/loss'))").value == "7"
    assert cell("sorted(trainer.validate(val))").value == "['val/acc', 'val/loss']"

    shown = cell("trainer.fit(data, val)")
    assert (shown.error, bars(shown)) == (None, [("1", "7/7"), ("2", "7/7")])
    assert shown.stdout == "reached 10\nreached 15\n"
    assert shown.value.startswith("Result(status='finished', step=15, epoch=3, metrics={")
    assert "SubscriberStats" not in shown.value

    shown = cell("await trainer.afit(data, val, max_epochs=5)")
    assert (shown.error, bars(shown)) == ("CancelledError", [("3", "2/7")])
    assert cell(standing).value == "('stopped', 17, 'step-00000017')"

    shown = cell("(await trainer.afit(data, val, max_epochs=5)).step")
    assert (shown.value, bars(shown)) == ("25", [("3", "7/7"), ("4", "7/7")])
    assert shown.stdout == "reached 20\nreached 25\n"

    assert cell("assert_same_bits(trainer.model, expected)").error is None
    steps = cell("[step for step, _ in curve(trainer.log_dir, 'train/loss')] == [*range(1, 26)]")
    assert steps.value == "True"
    assert cell("[t for t in threading.enumerate() if 'evtrain' in t.name]").value == "[]"
