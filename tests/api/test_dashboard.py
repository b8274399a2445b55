"""The pages, in a real browser."""

import shutil
from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.support.fixtures import require
from tests.support.scale import OLD, key, promote, trial, winner
from tuner.db.misses import add_misses
from tuner.spec.choice import Miss

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    program = require(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    require(find_spec("playwright"), "playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, service):
    """Opens the dashboard with the token as a password. It must load nothing else, and log no error."""
    context = browser.new_context(http_credentials={"username": "", "password": "client"})
    page, fetched, errors = context.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.resource_type))
    page.on("console", lambda message: errors.append(message.text))

    def open_page():
        page.goto(str(service(token="client").base_url))
        return page

    yield open_page
    context.close()
    assert set(fetched) == {"document"} and errors == []


def test_an_empty_dashboard_says_what_to_do(visit):
    assert "tuner sweep" in visit().inner_text("#groups")


def test_the_dashboard_leads_from_winners_to_one_searchs_trials(store, visit):
    promote(store, *(replace(winner(rows=8**i, gpu="H100"), time_us=10.0 * i) for i in (1, 2, 3)))
    promote(store, winner(gpu="H200", code=OLD))
    store.add_trials(key(gpu="H200"), [trial(1, 25.0), trial(2, error="illegal access"), trial(4)])
    add_misses(store, [Miss(key(999, "H100"), {}, 1234, 1.0), Miss(key(9999, "H100"), {}, 5, 1000.0)])
    page = visit()
    row = " ".join(page.inner_text("#groups tr.chosen").split())
    assert row == "scale H100 80GB HBM3 sm_90a 3 1.38× 2.27× 0"
    heights = [dot.bounding_box()["y"] for dot in page.locator(".family .winner circle").all()]
    floor = page.locator(".family .floor circle").first.bounding_box()["y"]
    assert floor > heights[0] > heights[1] > heights[2]
    assert "rows=8193..16384" in page.locator("#misses tr").nth(1).inner_text()
    assert "H200" in page.inner_text("#stale") and "H100" not in page.inner_text("#stale")

    page.locator("#groups tr", has_text="H200").get_by_role("link").click()
    page.locator(".family").get_by_role("link", name="rows=5..8").click()
    assert page.locator("#trials td:nth-child(2)").all_inner_texts() == ["ok", "ok", "crash"]
    assert "block=4" in page.inner_text("#final tr.chosen")
    page.click("summary")
    assert page.get_by_text("illegal access").is_visible()


def test_many_shapes_come_in_pages_that_fit_a_phone(store, visit):
    promote(store, *(winner(cols=cols) for cols in range(1, 9)))
    page = visit()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="Next").click()
    page.get_by_text("Page 2 of 2").wait_for()
    assert page.locator(".family").count() == 2


def test_stored_text_stays_text(store, visit):
    hostile = replace(
        winner(name=MARKUP, dtype=f'"&#{MARKUP}'), config={MARKUP: MARKUP}, heuristic_us=None, floor_us=None
    )
    promote(store, hostile)
    store.add_trials(hostile.key, [trial(error=MARKUP)])
    add_misses(store, [Miss(hostile.key, {}, 1, 1.0)])
    page = visit()
    assert MARKUP in page.inner_text("#misses") and page.locator("img").count() == 0
    page.locator(".family a").click()
    assert MARKUP in page.text_content("#trials pre") and page.locator("img").count() == 0
