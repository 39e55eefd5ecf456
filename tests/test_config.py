"""The workflows and netlify.toml, read by the tools that will read them. See .ci/install-tools."""

import json
import math
import os
import re
import subprocess
import tomllib

import pytest
import yaml

from everyrank import catalog
from tests.selection import in_shard, turn

TOOLS = catalog.ROOT / ".tools"
WORKFLOWS = sorted((catalog.ROOT / ".github/workflows").glob("*.yml"))


def output_of(*command):
    env = {**os.environ, "PATH": f"{TOOLS / 'conda/bin'}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=catalog.ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_a_workflow_can_only_read(path):
    workflow = yaml.safe_load(path.read_bytes())
    assert workflow["permissions"] == {"contents": "read"}
    assert not any("permissions" in job for job in workflow["jobs"].values())


@pytest.mark.parametrize("recipe", ["hyperpod_slinky", "kuberay"])
def test_an_image_has_the_tested_torch_and_the_sites_wheel(recipe):
    def torch_in(text):
        return sorted(re.findall(r"(?<!\S)torch(?:vision)?(?:[=<>~]\S+|(?=\s))", text))

    def code(path):
        return re.sub(r"#.*", "", path.read_text(encoding="utf-8"))

    program = catalog.find(recipe)
    dockerfile = code(program.folder / "Dockerfile")
    assert torch_in(dockerfile) == torch_in(code(catalog.ROOT / "requirements.txt")) != []
    assert "COPY everyrank-*.whl " in dockerfile
    page = program.main.read_text(encoding="utf-8")
    download = re.search(r"\(cd (\w+) && curl -fLO WHEEL_URL\)", page)
    builds = list(re.finditer(r"docker build (?:.*\\\n)*.* (\w+)\n", page))
    assert {build[1] for build in builds} == {download[1]}
    assert download.start() < builds[0].start()


def preview():
    config = tomllib.loads((catalog.ROOT / "netlify.toml").read_text(encoding="utf-8"))
    return config["context"]["deploy-preview"]["command"]


def test_a_preview_compares_with_the_newest_main_or_with_nothing(tmp_path):
    def shell(folder, script):
        identity = 'git() { command git -c user.name=a -c user.email=a@example.invalid "$@"; }'
        done = subprocess.run(
            ["bash", "-c", f"{identity}\n{script}"], cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    origin, clone = tmp_path / "origin", tmp_path / "clone"
    shell(tmp_path, "git init --initial-branch main origin")
    shell(origin, "git commit --allow-empty -m old && git clone . ../clone")
    shell(origin, "git commit --allow-empty -m new")
    (clone / "Makefile").write_text("html:\n\t@git log -1 --format=%s origin/main || echo none\n")
    assert "new" in shell(clone, preview()).splitlines()
    origin.rename(tmp_path / "out of reach")
    assert "none" in shell(clone, preview()).splitlines()


def test_the_shards_run_every_test_once():
    tests = [f"tests/test_seeds.py::test_it_learns[{seed}]" for seed in range(100)]
    parts = [[test for test in tests if in_shard(test, f"{part}/4")] for part in (1, 2, 3, 4)]
    assert sorted(test for part in parts for test in part) == sorted(tests)
    assert max(map(len, parts)) < 40


@pytest.mark.parametrize("count", [1, 3, 10, 12])
def test_a_rotation_reaches_every_case_in_as_few_days_as_it_can(count):
    cases, days = list(range(10)), range(7000, 7000 + math.ceil(10 / count))
    turns = [turn(cases, count, day) for day in days]
    assert {len(set(taken)) for taken in turns} == {min(count, 10)}
    assert set().union(*turns) == set(cases)


@pytest.mark.parametrize("shard", ["2", "0/4", "5/4", "1/0", "a/b"])
def test_a_shard_that_does_not_exist_is_refused(shard):
    with pytest.raises(pytest.UsageError, match="from 1/N to N/N"):
        in_shard("any", shard)


@pytest.mark.clusters
def test_the_workflows_and_scripts_are_clean():
    assert output_of("actionlint", *WORKFLOWS) == ""
    assert output_of("shellcheck", ".ci/run", ".ci/install-tools", ".ci/download-data") == ""


@pytest.mark.clusters
@pytest.mark.parametrize("context", ["production", "deploy-preview"])
def test_netlify_runs_the_pages_with_cpu_wheels(context):
    parser = TOOLS / "node_modules/.bin/netlify-config"
    config = json.loads(output_of(parser, "--offline", "--context", context))["config"]
    build = config["build"]
    assert build["command"] == {"production": "make html", "deploy-preview": preview()}[context]
    assert build["publish"] == str(catalog.ROOT / "_build/html")
    for name in ("TORCH_INDEX", "PIP_EXTRA_INDEX_URL"):
        assert build["environment"][name].endswith("/whl/cpu")
    assert ("BASE" in build["environment"]) == (context == "deploy-preview")
    (plugin,) = config["plugins"]
    script = (catalog.ROOT / plugin["package"].lstrip("/") / "index.js").read_text()
    assert all(f'"{folder}"' in script for folder in catalog.GALLERIES.values())
