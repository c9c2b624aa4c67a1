"""The Prefect UI in Chromium."""

import shutil
from contextlib import contextmanager
from urllib.parse import quote

from playwright.sync_api import expect, sync_playwright

_TIMEOUT_MS = 120_000


@contextmanager
def logged_in(api):
    """A page, 1,440 pixels wide. The browser can resolve no name."""
    expect.set_options(timeout=_TIMEOUT_MS)
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(
            base_url=api.url.removesuffix("/api"), viewport={"width": 1440, "height": 1000}
        )
        page.set_default_timeout(_TIMEOUT_MS)
        page.goto("/")
        page.locator("input[type=password]").fill(api.password)
        page.keyboard.press("Enter")
        page.wait_for_url("**/dashboard**")
        page.goto("about:blank")
        yield page
        browser.close()


def press(page, flow_run, action, confirmation):
    """Choose from the flow run's menu, confirm, and leave the page, whose live graph costs a whole core."""
    page.goto(f"/v2/runs/flow-run/{flow_run}?tab=Details")
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name=action, exact=True).click()
    dialog = page.locator("[role=dialog], [role=alertdialog]")
    dialog.get_by_role("button", name=confirmation, exact=True).click()
    expect(dialog).to_be_hidden()
    page.goto("about:blank")


def search(page, text):
    """Open the list of runs, as it is after typing `text` into its search box."""
    page.goto(f"/v2/runs?flow-run-search={quote(text)}")
    return page.get_by_role("main")


def open_artifact(page, api, flow_run, key):
    """Returns the artifact as it is rendered, after checking that nothing in it is cut off or sticks out."""
    page.goto(f"/v2/artifacts/artifact/{api.artifacts(flow_run)[key]['id']}")
    shown = page.get_by_test_id("markdown-display")
    expect(shown.locator("p").first).to_be_visible()
    assert shown.evaluate(
        "top => [top, ...top.children].every(each => each.scrollWidth <= each.clientWidth + 1)"
    )
    return shown
