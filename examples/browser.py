"""A browser agent: drives Chromium on a local page, with the page's state kept before and after its one irreversible click."""

import os
import shutil
from typing import Any

from model import ask, scripted, serving
from playwright.sync_api import sync_playwright

import backtrail

PAGE = """<p id="state">Basket: 1 item</p><button id="clear">Clear</button>
<button id="order" onclick="state.textContent = 'Order 17 placed'">Place order</button>"""
browser: dict[str, Any] = {}  # the open page, which only tools touch


@backtrail.tool(authority="shop", scope="account:demo")
def look(url: str) -> str:
    page = browser["page"]
    page.goto(url)
    backtrail.snapshot(
        backtrail.BrowserState(url, page.content(), page.screenshot(), account_scope="demo", locale="en")
    )
    return str(page.inner_html("body"))


def state_shown(selector: str) -> str:
    return str(browser["page"].inner_text("#state"))


@backtrail.tool(effect=True, idempotency_key="basket-17", precondition=state_shown, postcondition=state_shown)
def click(selector: str) -> str:
    browser["page"].click(selector)
    return state_shown(selector)


@backtrail.agent(release="browser-1")
def agent(shop: str, model: str) -> str:
    return click(ask(model, f"Give the selector that places the order:\n{look(shop)}"))


if __name__ == "__main__":
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright, serving(lambda *_: ("text/html", PAGE)) as site, scripted("#order") as url:
        chromium = playwright.chromium.launch(
            executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"), args=quiet
        )
        browser["page"] = chromium.new_page()
        print(agent(site, url))
