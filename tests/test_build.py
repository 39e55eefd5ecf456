"""The build cannot pass on a broken page, and it reruns exactly the pages that changed.

These tests build a site of two tiny pages with the real conf.py, extension and runtime.
"""

import json
import re
import shutil
import sys
import zipfile

import pytest

from everyrank import catalog
from everyrank.catalog import hashes
from tests import browsing, processes

PAGE = '''"""
A page
======

{prose}
"""

import os, sys, time
import everyrank

run = everyrank.start("page")

# %%
# Text.

{code}
'''
GOOD = 'run.check("sum", 2, equals=2)\nrun.finish()'
FAULTS = {
    "failed check": ('run.check("sum", 3, equals=2)\nrun.finish()', "failed checks: sum"),
    "sys.exit": (f"sys.exit(0)\n{GOOD}", "did not run to its end"),
    "never finished": ('run.check("sum", 3, equals=2)', "did not end with a passed"),
    "dead rank": (f"run.launch(lambda: os._exit(3))\n{GOOD}", "exited with status 3"),
    "hung ranks": (f"run.launch(time.sleep, 600)\n{GOOD}", "ran for more than"),
}


def write_page(root, name, code=GOOD, prose="Prose."):
    folder = root / "intermediate_source" / name
    folder.mkdir(exist_ok=True)
    (folder / "README.rst").write_text("A page\n======\n\nIts summary.\n")
    (folder / "main.py").write_text(PAGE.format(code=code, prose=prose))
    return folder


@pytest.fixture
def root(tmp_path):
    for folder in ("everyrank", "_ext", "_static"):
        shutil.copytree(catalog.ROOT / folder, tmp_path / folder)
    for file in ("conf.py", "Makefile", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(catalog.ROOT / file, tmp_path)
    for source in catalog.GALLERIES:
        (tmp_path / source).mkdir()
        (tmp_path / source / "index.rst").write_text(
            f"G\n=\n\n.. programs:: {source}\n   :toctree:\n"
        )
    home = ".. _install:\n\nSite\n====\n\n.. status::\n\n.. toctree::\n   :glob:\n\n   */index\n"
    (tmp_path / "index.rst").write_text(home)
    write_page(tmp_path, "first")
    return tmp_path


def build(root, **variables):
    env = {**processes.ENV, "PYTHONPATH": "", "ONLY": "", "BASE": "", "MAKEFLAGS": ""} | variables
    return processes.finished("make", "html", f"PYTHON={sys.executable}", cwd=root, env=env)


def pages_run(root, **variables):
    status, output = build(root, **variables)
    assert status == 0, output
    return re.findall(r"(\w+)/main.py ran in", output)


def full(value):
    return pytest.param(value, marks=pytest.mark.full)


@pytest.mark.rotates(2)
@pytest.mark.parametrize("fault", [f if f == "failed check" else full(f) for f in FAULTS])
def test_a_broken_run_fails_the_build_and_names_the_page(fault, root):
    code, cause = FAULTS[fault]
    write_page(root, "first", code)
    status, output = build(root, EVERYRANK_PAGE_SECONDS="8" if fault == "hung ranks" else "300")
    assert status != 0
    assert cause in output
    assert "error: the page intermediate_source/first/main.py" in output
    assert not (root / "_build/runs/first/cache-key").exists()


@pytest.mark.full
def test_broken_prose_fails_the_build_every_time(root):
    write_page(root, "first", prose=".. include:: gone.rst\n\n:doc:`/nowhere`")
    for _ in range(2):
        status, output = build(root)
        assert status != 0
        assert re.search(r"(?s)first/main.rst.*gone.rst", output)
        assert re.search(r"first/main.rst.*unknown document: '/nowhere'", output)


@pytest.mark.full
def test_a_dead_plain_link_fails_the_build(root):
    write_page(root, "first", prose="`A file <gone.html>`_ and `a place <../index.html#gone>`_.")
    status, output = build(root)
    assert status != 0
    assert "first/main.html links to gone.html" in output
    assert "first/main.html links to ../index.html#gone" in output


@pytest.mark.full
def test_a_folder_that_yields_no_page_fails_the_build(root):
    folder = write_page(root, "second")
    (folder / "main.py").rename(folder / "train.py")
    status, output = build(root)
    assert status != 0
    assert "intermediate_source/second/main.py is missing" in output


@pytest.mark.full
def test_only_changed_pages_run_again_and_the_stamp_and_downloads_follow(root):
    second, site = write_page(root, "second"), root / "_build/html"

    def page():
        return (root / "_build/html/intermediate/second/main.html").read_text(encoding="utf-8")

    def cells():
        """The status table's CPU and GPU columns."""
        home = (root / "_build/html/index.html").read_text(encoding="utf-8")
        return [s for row in home.split("<tr") for s in re.findall(r"er-cell-(\w+)", row)[:2]]

    assert pages_run(root, ONLY="first") == ["first"]
    assert "Not run for this build" in page()
    assert pages_run(root) == ["second"]
    assert "has not run on a GPU" in page()

    record = json.loads((root / "_build/runs/second/run.json").read_bytes())
    record |= {"place": "GPU,\n\n.. raw:: html\n\n   <i>", "hardware": "<b>T4</b> `x`_"}
    record["summary"] = "*See* https://elsewhere.example and me@elsewhere.example |x|::"
    record |= hashes.for_record(catalog.Program(second))
    (root / "records/second").mkdir(parents=True)
    (root / "records/second/gpu.json").write_text(json.dumps(record))
    remote = "https://token:secret@github.com/owner/name.git"
    assert pages_run(root, SITE_URL="https://site.example/a b/", REPOSITORY_URL=remote) == []
    assert "&lt;b&gt;T4&lt;/b&gt; `x`_" in page()
    home = (site / "index.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;" in home and "*See* https://elsewhere.example" in home
    assert not re.search(r'href="[^"]*elsewhere', home)
    (install,) = browsing.commands("intermediate/second/main.html", "pip install", site=site)
    assert install.startswith("pip install -c https://site.example/a%20b/constraints.txt ")
    for suffix in (".py", ".ipynb"):
        assert install in (site / browsing.download("second", suffix, site)).read_text("utf-8")
    assert 'href="https://github.com/owner/name"' in page()
    assert not re.search(r"secret|address\.js", page())
    assert not re.search("has not run on a GPU|Out of date", page())
    assert cells() == ["passed", "absent", "passed", "passed"]
    assert "earlier package" not in page()

    (second / "sibling.py").write_text("")
    assert pages_run(root) == ["second"]
    assert "Out of date" in page()
    assert cells() == ["passed", "absent", "passed", "stale"]
    with (root / "everyrank/runtime/checks.py").open("a") as file:
        file.write("# A change.\n")
    for private in (second / ".env", second / "runs" / "model.pt"):
        private.parent.mkdir(exist_ok=True)
        private.write_text("")
    (site / "everyrank-0.0.1-py3-none-any.whl").write_text("")
    assert pages_run(root) == ["first", "second"]
    assert "owner/name" not in page()
    (wheel,) = site.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("everyrank/runtime/checks.py").endswith(b"# A change.\n")
        packed = {name.partition("/second/")[2] for name in archive.namelist()}
    assert packed == {"", "README.rst", "main.py", "sibling.py"}
    with zipfile.ZipFile(site / browsing.download("second", ".zip", site)) as archive:
        assert archive.read(f"second/{wheel.name}") == wheel.read_bytes()
    assert len(list(site.glob("_downloads/*/main.ipynb"))) == 1  # the first page's


@pytest.mark.full
def test_a_short_version_follows_both_files_and_runs_no_page_again(root):
    def write(name, code):
        script = f'"""A script.\n\npython minimal.py\n"""\n\nimport torch\n{code}\n'
        (root / "intermediate_source" / name / "minimal.py").write_text(script)

    def diff():
        page = "intermediate/second/main.html"
        return browsing.commands(page, "@@", site=root / "_build/html")[0].splitlines()

    write_page(root, "second", prose=".. short-version:: first")
    write("second", "x = '<b>'")
    status, output = build(root)
    assert status != 0
    assert re.search(r"second/main.rst.*first has no minimal.py", output)
    write("first", "x = 1")
    assert pages_run(root) == []
    assert diff() == ["@@ line 6 @@", " import torch", "-x = 1", "+x = '<b>'"]
    write("first", "x = 1\n" * 19 + "x = 2")
    assert pages_run(root) == []
    assert diff()[2:] == ["-x = 1", "-    ... and the 19 lines after it", "+x = '<b>'"]


def test_make_serve_builds_with_its_own_address(root):
    (python := root / "python").write_text('#!/bin/sh\necho "ran $2 at $SITE_URL"\n')
    python.chmod(0o755)
    command = ["make", "serve", "PORT=8123", f"PYTHON={python}"]
    output = processes.finished(*command, cwd=root, env=processes.ENV | {"MAKEFLAGS": ""})[1]
    assert "ran sphinx at http://127.0.0.1:8123" in output


@pytest.mark.full
def test_a_preview_leads_to_the_pages_that_changed(root):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        assert processes.finished("git", *identity, *arguments, cwd=root)[0] == 0

    def banner(base):
        pages_run(root, BASE=base)
        html = (root / "_build/html/intermediate/first/main.html").read_text(encoding="utf-8")
        return "".join(re.findall(r"(?s)bd-header-announcement__content.*?</aside>", html))

    shutil.copy(catalog.ROOT / ".gitignore", root)
    write_page(root, "drawn", prose=".. diagram:: ddp\n\n   Two ranks.")
    git("init", "--initial-branch", "main")
    git("add", ".")
    git("commit", "--message", "Start")
    git("switch", "--create", "change")
    write_page(root, "added")
    git("add", ".")
    git("commit", "--message", "Add a page")
    for name in ("diagrams/ddp.svg", "site.css"):
        with (root / "_static" / name).open("a") as file:
            file.write("\n")
    shown = banner("main")
    assert re.findall(r'href="([^"]+)"', shown) == ["../added/main.html", "../drawn/main.html"]
    assert re.findall(r"<code>(.*?)</code>", shown) == ["main", "_static/site.css"]
    assert "could not compare this build with <code>&lt;gone&gt;" in banner("<gone>")
    assert banner("") == ""
