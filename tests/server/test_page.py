"""The page, in the system's Chromium."""

import shutil

import pytest

from engine.runtime.requests import Finished
from engine.runtime.statistics import Statistics, Totals
from engine.server.access import Access
from tests.server.programs import until
from tests.server.scripted import tokens

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script> **é** &amp;'


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    sync_api = pytest.importorskip("playwright.sync_api")
    offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_api.sync_playwright() as playwright:
        sync_api.expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=chromium, args=offline).new_page()


def test_chat_and_live_figures(server_with, page):
    from playwright.sync_api import expect

    def say(text):
        page.get_by_label("Message", exact=True).fill(text)
        page.keyboard.press("Enter")

    script = f"<think><b>hmm</b></think>{HOSTILE}"
    server = server_with("Qwen-Qwen3-0.6B", script, access=Access("sesame"))
    fetched, faults = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(server.url)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.get_by_label("Model")).to_have_value("tiny")
    expect(page.locator("#placement tr").first).to_have_text("cpu")
    expect(page.locator("#remarks")).to_contain_text("Context 8,192")

    say("<i>one</i>")
    expect(page.locator(".footnote")).to_contain_text("cached")
    assert page.locator(".answer").text_content() == HOSTILE
    assert page.locator(".reasoning").text_content() == "<b>hmm</b>"
    assert page.locator("#turns :is(img, script, b, i)").count() == 0

    server.workers.script = None
    server.workers.statistics = lambda: Statistics(1, reply_rate=42.0, totals=Totals(1, 200, 150))
    say("two")
    job = server.workers.job(1)
    assert HOSTILE in server.prompt
    job.deliver(tokens("so far"))
    expect(page.locator(".answer").last).to_have_text("so far")
    expect(page.locator("#reply-rate")).to_have_text("42.0 tokens/s")
    expect(page.locator("#prefix-hits")).to_have_text("75.0%")
    page.get_by_role("button", name="Stop").click()
    until(lambda: job in server.workers.cancelled)

    expect(page.locator("#send")).to_have_text("Send")
    say("three")
    server.workers.job(2).deliver([Finished("error", "The worker died.")])
    expect(page.locator(".error")).to_have_text("The worker died.")
    expect(page.locator("#prompt")).to_have_value("three")

    assert page.title() == "Windlass" and not faults
    assert all(url.startswith(server.url) for url in fetched)
