"""The system's Chromium. No host name resolves in it, so it can reach nothing but loopback."""

import contextlib
import shutil

FLAGS = [
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def browser_page():
    """Any error of a script fails the caller."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page, errors = browser.new_page(viewport={"width": 1240, "height": 900}), []
        page.on("pageerror", errors.append)
        try:
            yield page
        finally:
            browser.close()
            assert errors == []


def drag(page, selector, start, end):
    """Between two shares of its width."""
    box = page.locator(selector).first.bounding_box()
    y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + start * box["width"], y)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], y)
    page.mouse.up()


def click_on(page, selector):
    """The page is drawn anew as steps arrive, so this goes by place."""
    page.evaluate("(s) => document.querySelector(s).scrollIntoView({ block: 'center' })", selector)
    box = page.evaluate(
        "(s) => document.querySelector(s).getBoundingClientRect().toJSON()", selector
    )
    page.mouse.click(box["right"] - 3, box["y"] + box["height"] / 2)
