"""The planner's page in Chromium, against the Python planner."""

import json
from urllib.parse import urlencode

import pytest

from everyrank import BadInput, plan
from everyrank.plan.config import from_config
from tests.plan import samples
from tests.test_browser import serious_findings

pytestmark = pytest.mark.browser
URL = "guides/planner.html"
#: Fills in the whole form, as typing would, and returns what the page then shows.
ASK = """(values) => {
  for (const field of document.getElementById("plan-form").elements) {
    const value = values[field.id.slice(5)];
    if (field.type === "checkbox") field.checked = value ?? false;
    else field.value = value ?? "";
  }
  document.getElementById("plan-gpus").dispatchEvent(new Event("input", {bubbles: true}));
  const texts = (selector) => [...document.querySelectorAll(selector)].map((e) => e.textContent);
  return {
    status: texts("#plan-status")[0], json: texts("#plan-json")[0],
    meshes: texts(".plan-layout strong"), figures: texts(".plan-figures"),
    commands: texts(".plan-command"),
  };
}"""


def ask(page, request):
    values = {"gpu": "H100", "gpus": 8} | request
    if not isinstance(request["model"], str):
        values |= {"model": "config.json", "config": json.dumps(request["model"])}
    elif request["model"].endswith("B"):
        values |= {"model": "count", "parameters": request["model"]}
    return page.evaluate(ASK, values)


def nearly(value):
    """The same structure, with room for rounding in its floats."""
    if isinstance(value, dict):
        return {key: nearly(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [nearly(inner) for inner in value]
    return pytest.approx(value, rel=1e-9) if isinstance(value, float) else value


@pytest.mark.parametrize("count", [30, pytest.param(120, marks=pytest.mark.full)])
def test_the_page_gives_the_python_planners_results(count, visit, tmp_path, capsys):
    page, statuses = visit(URL), []
    for request in samples.requests(count, seed=2):
        statuses.append(plan.main([*samples.argv(request, tmp_path), "--json"]))
        expected, shown = json.loads(capsys.readouterr().out), ask(page, request)
        assert json.loads(shown["json"]) == nearly(expected), request
        rows = expected.get("layouts", [])[:5] or list(filter(None, [expected.get("closest")]))
        assert shown["meshes"] == ["dp {dp} × fsdp {fsdp} × tp {tp}".format(**r) for r in rows]
        assert shown["commands"] == [row["command"] for row in rows if row["command"]]
        for figure, row in zip(shown["figures"], rows, strict=True):
            size = float(figure.split()[0].replace(",", ""))
            assert size == pytest.approx(row["memory_bytes"]["total"] / 1e9, rel=0.051)
    assert min(statuses.count(0), statuses.count(1)) > count / 8


def test_the_page_refuses_what_python_refuses_in_the_same_words(visit):
    page = visit(URL)
    for config, _ in samples.REFUSED:
        with pytest.raises(BadInput) as refusal:
            from_config(config)
        shown = ask(page, {"model": config})
        assert (shown["status"].lower(), shown["meshes"]) == (str(refusal.value).lower(), [])


def test_a_bad_field_is_named_and_no_old_result_stays(visit):
    page = visit(URL)
    for request, words in [
        ({"gpus": 0}, "GPUs in all: give a whole number from 1 to 65,536"),
        ({"gpus": ""}, "GPUs in all"),
        ({"batch": 2.5}, "Global batch"),
        ({"context": "8kb"}, "Sequence length"),
        ({"model": "0B"}, "needs some parameters"),
        ({"model": "count"}, "such as 7.5B"),
        ({"four_bit": True, "lora": 0}, "cannot be trained"),
        ({"memory": -1}, "GPU memory (GB): give a number"),
        ({"gpus": 12, "gpus_per_node": 8}, "do not fill nodes of 8"),
        ({"gpu": "T4", "precision": "bf16"}, "Use fp16"),
        ({"model": "config.json"}, "Paste"),
        ({"model": "config.json", "config": "{'model_type': 'llama'}"}, "not JSON"),
        ({"model": "config.json", "config": "x" * 1_000_001}, "limit of 1 MB"),
    ]:
        assert ask(page, {"model": "gpu"})["meshes"]
        shown = ask(page, {"model": "gpu"} | request)
        assert words in shown["status"]
        assert not shown["meshes"]


def test_a_pasted_config_is_read_and_stays_text(visit):
    page = visit(URL)
    page.get_by_label("Model", exact=True).select_option("config.json")
    box = page.get_by_label("The text of a Hugging Face config.json")
    box.fill("\ufeff" + json.dumps(samples.LLAMA3, indent=2))
    assert "8,030,261,248 parameters" in page.locator("#plan-results").inner_text()
    markup = "<b id=pasted>bold</b>"
    for key in ("model_type", "hidden_size"):
        box.fill(json.dumps(samples.LLAMA3 | {key: markup}))
        assert markup in page.locator("#plan-status").inner_text()
        assert page.locator("#pasted").count() == 0


def test_from_nothing_fits_to_a_copied_command_by_keyboard_alone(visit):
    page = visit(URL)
    page.get_by_label("GPUs in all").focus()
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.type("1")
    assert page.locator("#plan-status").inner_text().startswith("Nothing fits")
    for _ in range(13):  # past the other twelve fields
        page.keyboard.press("Tab")
    assert page.locator(":focus").inner_text().startswith("Use 4 GPUs")
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Copied").wait_for()
    best = plan.plan(plan.find_job("llama3-8b"), plan.cluster("H100", 4))["layouts"][0]
    assert page.evaluate("navigator.clipboard.readText()") == best["command"]


def shown_plan(page):
    return json.loads(page.locator("#plan-json").text_content())


def test_the_address_holds_the_plan_through_a_reload_a_link_and_back(visit):
    page = visit(URL)
    ask(page, {"model": samples.LLAMA3, "gpu": "A10G", "gpus": 1, "memory": 24, "lora": 8})
    page.get_by_label("Sequence length").press_sequentially("32k")
    before = shown_plan(page)
    assert (before["job"]["context"], before["layouts"]) == (32_768, [])
    page.reload()
    assert shown_plan(page) == before
    for remedy in range(len(before["would_fit"])):
        page.locator(".plan-remedies button").nth(remedy).click()
        after, link = shown_plan(page), page.url
        assert after["layouts"]
        page.go_back()
        assert shown_plan(page) == before
    page.goto("about:blank")
    page.goto(link)
    assert shown_plan(page) == after


def test_a_link_to_a_section_keeps_the_plan_in_the_address(visit):
    from playwright.sync_api import expect

    page = visit(URL)
    ask(page, {"model": "qwen3-8b", "gpus": 3, "lora": 8})
    before = shown_plan(page)
    for section in ["the-gpus", ""]:
        page.locator(f"a[href='#{section}']").first.evaluate("link => link.click()")
        page.wait_for_function("end => location.hash.endsWith(end)", arg=f"&section={section}")
        assert shown_plan(page) == before
        link = page.url
        page.goto("about:blank")
        page.goto(link)
        assert shown_plan(page) == before
        if section:
            expect(page.locator("#the-gpus h2")).to_be_in_viewport()


def test_a_bad_address_is_named_and_stays_text(visit):
    page, markup = visit(URL), "<b id=pasted>bold</b>"
    for values, words in [
        ({"model": "__proto__"}, "Model: choose one"),
        ({"precision": markup}, "Precision: choose one"),
        ({"gpus": "8; echo"}, "GPUs in all"),
        ({"model": "config.json", "config": json.dumps({"model_type": markup})}, markup),
    ]:
        page.goto(f"{URL}#{urlencode(values)}")
        assert words in page.locator("#plan-status").inner_text()
        assert page.locator("#pasted, .plan-layout").count() == 0


def test_another_architecture_asks_for_its_count_and_long_lists_are_cut(visit):
    page = visit(URL)
    assert not page.get_by_label("Parameters").is_visible()
    ask(page, {"model": {"model_type": "gpt2"}, "gpus": 2})
    page.get_by_label("Parameters").press_sequentially("1.5B")
    assert shown_plan(page)["zero_state_bytes"][3] == 12e9
    assert len(ask(page, {"model": "gpu", "gpus": 64})["meshes"]) == 5
    page.get_by_role("button", name="Show all").click()
    assert page.locator(".plan-layout").count() == len(shown_plan(page)["layouts"]) > 5


def test_a_count_is_not_kept_for_another_config(visit):
    page = visit(URL)
    ask(page, {"model": "1.5B"})
    page.get_by_label("Model", exact=True).select_option("config.json")
    for kind in ("gpt2", "falcon"):
        page.get_by_label("The text of a Hugging Face").fill(json.dumps({"model_type": kind}))
        assert "Give its count" in page.locator("#plan-status").inner_text()
        page.get_by_label("Parameters").fill("7B")
        assert shown_plan(page)["parameters"] == 7e9


def test_the_state_alone_is_judged_as_python_judges_it(visit, tmp_path, capsys):
    page, verdicts = visit(URL), set()
    for model in ("gpt-oss-120b", "70B"):
        for flags in [
            {"gpu": "RTX-4090", "gpus": 1, "offload": True},
            {"gpu": "RTX-4090", "gpus": 1, "offload": True, "lora": 16},
            {"gpu": "RTX-4090", "gpus": 2, "offload": True, "lora": 16, "host_memory": 400},
            {"gpus": 4, "four_bit": True},
            {"gpus": 16, "precision": "fp16"},
        ]:
            request = {"model": model} | flags
            plan.main([*samples.argv(request, tmp_path), "--json"])
            expected, shown = json.loads(capsys.readouterr().out), ask(page, request)
            assert json.loads(shown["json"]) == nearly(expected), request
            verdicts.add((expected["state_fits"], shown["status"].partition(" in ")[0]))
    assert verdicts == {(True, "Not ruled out"), (False, "Nothing fits")}
    # The page cannot build a pasted config, and takes the size of a block from the count.
    pasted = {"model_type": "gpt_oss", "vocab_size": 201_088, "hidden_size": 2880}
    ask(page, {"model": pasted | {"num_hidden_layers": 36}, "parameters": "116.83B", "gpus": 64})
    estimated = shown_plan(page)["gpu_bytes"]
    ask(page, {"model": "gpt-oss-120b", "gpus": 64})
    assert estimated == pytest.approx(shown_plan(page)["gpu_bytes"], rel=1e-3)


def test_offloading_names_the_cpu_memory_of_each_node(visit):
    page = visit(URL)
    request = {"model": "llama3-70b", "gpu": "RTX-4090", "gpus": 1, "lora": 16}
    assert "Each node needs 167.6 GB" in ask(page, request | {"offload": True})["status"]
    ask(page, request)
    page.get_by_role("button", name="Use offloading, 187 GB of CPU memory in each node").click()
    assert "Each node needs 167.6 GB" in page.locator(".plan-layout").inner_text()


@pytest.mark.parametrize("scheme", ["light", pytest.param("dark", marks=pytest.mark.full)])
def test_each_state_suits_a_phone_and_axe(scheme, visit):
    page = visit(URL, width=375, scheme=scheme)
    for request in [
        {"model": samples.CONFIGS[2], "gpus": 2, "gpus_per_node": 1},
        {"model": "llama3-8b", "gpus": 1},
        {"model": samples.LLAMA3 | {"model_type": "w" * 100}, "batch": ""},
        {"model": "gpu", "gpus": 0},
    ]:
        ask(page, request)
        assert serious_findings(page) == []  # this also opens every layout
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
