"""Headless Chromium, for the tests that are marked `browser`."""

import os
import shutil

import pytest

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("google-chrome")
    assert executable, "These tests need Chromium on PATH."
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("profile"),
            executable_path=executable,
            args=FLAGS,
            has_touch=True,
            permissions=["clipboard-read", "clipboard-write"],
            chromium_sandbox=os.geteuid() != 0,
        ) as context,
    ):
        context.set_default_timeout(10_000)
        yield context


@pytest.fixture
def show(browser, tmp_path):
    """Opens markup as a file. Any other request, error or breach of policy fails the test."""
    page, path, trouble = browser.new_page(), tmp_path / "report.html", []
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))

    def show(markup):
        path.write_text(markup)
        page.goto(path.as_uri())
        return page

    show.trouble = trouble
    yield show
    page.close()
    assert not trouble
