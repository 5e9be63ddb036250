"""A console in a process of its own, a real browser, and the story that both deployments must tell."""

import contextlib
import csv
import html
import re
import subprocess
import sys

import httpx2
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.refund_story import AGENT, NOTE
from tests.support import cli, eventually, program

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
_FOCUSED = "(e => e?.matches('a, button, summary') ? e.ariaLabel ?? e.innerText : '')(document.activeElement)"


@contextlib.contextmanager
def serving(*options):
    with subprocess.Popen(
        [sys.executable, "-m", "backtrail", "serve", "--port", "0", *options], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            with httpx2.Client(base_url=server.stdout.readline().split()[-1], timeout=60) as client:
                client.announced = server.stdout
                yield client
        finally:
            server.kill()


@contextlib.contextmanager
def browsing(errors=()):
    """Fails if a page logs an error, as a broken security policy would, unless that holds one of the `errors`."""
    with sync_playwright() as playwright:
        browser, logged = (
            playwright.chromium.launch(
                executable_path=program("chromium", "chromium-browser", "google-chrome"), args=QUIET
            ),
            [],
        )
        page = browser.new_page()
        page.on("console", lambda message: logged.append(message.text))
        page.on("pageerror", lambda error: logged.append(error))
        yield page
        browser.close()
    assert [each for each in logged if not any(expected in str(each) for expected in errors)] == []


expect.set_options(timeout=30_000)


def text_of(markup):
    return " ".join(
        html.unescape(re.sub(r"<[^>]*>", " ", markup.partition("<main")[2].partition("</main>")[0])).split()
    )


def faults_of(page):
    """What axe finds serious, and any width that does not fit, in light on a desk and in dark on a phone."""
    faults = []
    for scheme, width in (("light", 1280), ("dark", 390)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        found = Axe().run(page).response["violations"]
        faults += [(f["id"], f["nodes"][0]["html"]) for f in found if f["impact"] in ("serious", "critical")]
        faults += [("too wide", width)] * page.evaluate("Number(document.documentElement.scrollWidth > innerWidth)")
    page.set_viewport_size({"width": 1280, "height": 800})
    return faults


def press(page, name):
    """Reaches a control with Tab alone, and presses Enter."""
    page.get_by_role("link", name=name).or_(page.get_by_text(name)).first.wait_for()
    for _ in range(150):
        if name in page.evaluate(_FOCUSED):
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reached {name!r}")


def work_the_incident(shop, client, page):
    """By keyboard, from a customer's word to the cause, the harmed runs and the gate."""
    page.goto(f"{client.base_url}/runs")
    page.get_by_role("searchbox").fill(" ord-1 ")
    page.keyboard.press("Enter")
    expect(page.locator("#count")).to_have_text("1 run")
    expect(page.locator(".task")).to_have_text("ORD-1")
    press(page, shop.runs["ORD-1"][:12])
    expect(page.locator(".turn.user")).to_contain_text("Please refund ORD-1")
    expect(page.locator(".said")).to_have_text("I have refunded 4000 cents for ORD-1.")
    page.wait_for_load_state()
    page.evaluate("window.isTheSamePage = true")
    press(page, "cents 4000")
    expect(page.locator("aside .picked")).to_contain_text("50% from the result of find_policy at step 4")
    press(page, "Open step 4")
    expect(page.locator("aside")).to_contain_text("Opened items are refunded at 50%.")
    expect(page.locator(".selected .head a")).to_have_text("4 find_policy")
    page.keyboard.press("Escape")
    expect(page.locator("aside")).to_be_hidden()
    assert page.evaluate("[window.isTheSamePage, document.activeElement.innerText]") == [True, "4 find_policy"]
    for step in ("Step 4: tool find_policy", "Step 6: tool refund"):
        with page.expect_event("load"):  # the page loads itself anew, which `go_back` would take for a failure
            page.evaluate("setTimeout(() => history.back())")
        expect(page.locator("aside h2")).to_have_text(step)
    press(page, "This is wrong: cents")
    expect(page.locator(".suspect").first).to_contain_text("Most likely: step 4, the data that a tool returned")
    press(page, "Who else was harmed?")
    expect(page.locator("h1")).to_have_text("2 runs harmed, of 5 exposed")
    with page.expect_download() as saved:
        press(page, "as CSV")
    assert shop.orders(csv.DictReader(saved.value.path().read_text().splitlines())) == ["ORD-1", "ORD-3"]
    expect(page.locator("td").filter(has_text="6170").first).to_contain_text(NOTE[-11:])

    page.goto(f"{client.base_url}/runs/default/{shop.runs['ORD-1']}")
    press(page, "Add a score or a note")
    page.get_by_label("Comment").fill("The 2024 policy was used.")
    page.get_by_role("button", name="Add").press("Enter")
    expect(page.locator(".score")).to_contain_text("The 2024 policy was used.")

    shop.fix()
    assert cli("gate", "--where", "true", *AGENT, "--rerun", "find_policy", "--live", "model").status == 1
    eventually(lambda: "2 changed" in client.get("/releases").text)
    page.goto(f"{client.base_url}/releases")
    press(page, "2 changed")
    expect(page.locator("del")).to_contain_text(["cents=4000", "cents=6170"])
    expect(page.locator("ins")).to_contain_text(["cents=6400", "cents=9872"])
