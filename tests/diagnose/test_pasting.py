"""In Chromium: a log that is pasted into the Troubleshooting box, or into the search."""

from urllib.parse import quote

import pytest

from tests.diagnose.samples import PASTED, TYPED

pytestmark = pytest.mark.browser
PAGE = "guides/troubleshooting.html"
FIRST_FOR_EACH = """(texts) => texts.map((text) => {
  const box = document.getElementById("fault-query");
  box.value = text;
  box.dispatchEvent(new Event("input"));
  return document.querySelector("#fault-results li")?.dataset.entry.replace("error-", "");
})"""


def first_search_result(page):
    page.get_by_text("Search finished").wait_for()
    return page.locator("ul.search li > a").first


def test_each_error_and_each_word_gets_its_own_entry_first(visit):
    expected = PASTED | TYPED
    found = visit(PAGE).evaluate(FIRST_FOR_EACH, list(expected))
    assert dict(zip(expected, found, strict=True)) == expected


@pytest.mark.full
@pytest.mark.xdist_group("failed jobs")
@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    ("fault", "entry"),
    [
        ("exception", "exception"),
        ("sigkill", "sigkill"),
        ("segfault", "sigsegv"),
        ("hang", "gloo-timeout"),
        ("early", "missing-file"),
    ],
)
def test_a_real_jobs_whole_log_leads_to_its_cause_in_both(fault, entry, failed, visit):
    log, page = (failed(fault) / "job.log").read_text(), visit(PAGE)
    assert page.evaluate(FIRST_FOR_EACH, [log]) == [entry]
    page.goto("search.html")
    page.locator(".bd-search-container input").fill(log)
    page.keyboard.press("Enter")
    first_search_result(page).click()
    page.locator(f"li#error-{entry}:target").wait_for()


@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    ("first", "every"), [(0, 30), *(pytest.param(i, 5, marks=pytest.mark.full) for i in range(5))]
)
def test_the_search_puts_an_errors_entry_first(first, every, visit):
    page, expected, found = visit("search.html"), dict(list(PASTED.items())[first::every]), {}
    for text in expected:
        page.goto(f"search.html?q={quote(text)}")
        found[text] = first_search_result(page).get_attribute("href").partition("#error-")[2]
    assert found == expected


def test_a_search_result_leads_to_the_matching_section(visit):
    page = visit("search.html?q=PowerSGD")
    page.locator("ul.search a[href$='ddp_internals/main.html#send-fewer-bytes']").wait_for()


def test_the_box_is_in_sight_keeps_text_as_text_and_survives_back(visit):
    page = visit(PAGE)
    box, results = page.get_by_label("Paste your log"), page.locator("#fault-results li")
    assert sum(box.bounding_box()[key] for key in ("y", "height")) < 800
    box.fill("words that no entry has")
    assert page.get_by_text("Paste the whole log").is_visible() and not results.count()
    box.fill("[rank1]: KeyError: <img src=x onerror=alert(1)>")
    assert "<img src=x" in results.inner_text() and not results.locator("img").count()
    with page.expect_navigation():
        results.get_by_role("link").click()
    page.go_back()
    results.wait_for()
    assert page.locator(".er-faults li:visible").count() == 1
