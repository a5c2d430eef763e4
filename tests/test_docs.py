"""The manual: its code runs, and its names and links lead somewhere."""

import contextlib
import os
import re
import signal
import subprocess

import pytest
from kit import ROOT, script

import evtrain as ev

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))
TEXTS = {page: page.read_text("utf-8") for page in (README, ROOT / "CHANGELOG.md", *PAGES)}


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", TEXTS[page], re.DOTALL))


@pytest.fixture(scope="module")
def run_in(tmp_path_factory):
    """Runs a folder's page.py in a process of its own, forked so that torch is imported once."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("docs")):
        server = script("""
            import os, runpy, sys
            import torch._dynamo, evtrain.trainer

            for line in sys.stdin:
                if not os.fork():
                    os.chdir(line.rstrip())
                    for stream in 1, 2:
                        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
                    runpy.run_path("page.py", run_name="__main__")
                    sys.exit()
                print(os.wait()[1], flush=True)
        """)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(**server, **options, cwd=folder, text=True) as process:

        def run(folder):
            print(folder, file=process.stdin, flush=True)
            return int(process.stdout.readline()), (folder / "output").read_text("utf-8")

        yield run
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs_after_the_readmes(page, run_in, tmp_path):
    (tmp_path / "page.py").write_text(code_of(README) + code_of(page), "utf-8")
    status, output = run_in(tmp_path)
    assert status == 0, output
    assert "Epoch 2: 100%" in output
    assert "Traceback" not in output  # a subscriber's failure would not change the status


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", TEXTS[page]), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", TEXTS, ids=lambda page: page.name)
def test_names_and_links_exist(page):
    assert {*re.findall(r"\bev\.([A-Za-z]\w*)", TEXTS[page])} <= {*ev.__all__}
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page_and_the_trainers_page_every_setting():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in TEXTS[README]] == []
    settings = TEXTS[ROOT / "docs/trainer.md"].partition("## Settings")[2]
    assert [name for name in ev.Settings.model_fields if f"`{name}`" not in settings] == []
