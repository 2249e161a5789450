"""The chat page in Chromium."""

import os
import re
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.server.harness import MODEL, serving, wait_for

CHROMIUM, DRIVER = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
QUIET = ["disable-background-networking", "disable-component-update", "disable-sync", "disable-quic", "no-first-run"]
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on PATH")

# Adds the test's script to each request, and keeps what the page sent.
SCRIPTED_FETCH = """
window.realFetch ??= window.fetch;
const extra = arguments[0];
window.fetch = (path, options) => {
  if (options.body) window.sent = JSON.parse(options.body);
  return realFetch(path, options.body ? { ...options, body: JSON.stringify({ ...window.sent, ...extra }) } : options);
};
"""


def open_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for name in ["headless", "disable-gpu", *QUIET, *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{name}")
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


@pytest.fixture(scope="module")
def browser():
    with open_browser() as driver:
        yield driver


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)[-1]


def ask(browser, text, extra, wait=True):
    browser.execute_script(SCRIPTED_FETCH, extra)
    find(browser, "#input").send_keys(text, Keys.ENTER)
    if wait:
        wait_for(find(browser, "#send").is_displayed)


def test_markup_stays_text_and_reasoning_is_folded(browser, scripted):
    markup = "<img src=x onerror=\"document.title='run'\"> <b>bold</b>\n  & <script>document.title='run'</script>"
    browser.get(scripted.url)
    wait_for(lambda: find(browser, "#model").text == MODEL)
    ask(browser, "<i>Hi</i>", scripted.script(f"<u>hm</u></think>{markup}", delay=0.002))
    assert find(browser, ".user").text == "<i>Hi</i>" and find(browser, ".assistant .content").text == markup
    assert browser.title == "latentserve" and not browser.find_elements(By.CSS_SELECTOR, "main :is(img, b, i, u)")
    assert re.fullmatch(r"\d+ tokens · [\d.]+ tokens/s", find(browser, ".status").text)
    assert not find(browser, ".reasoning").is_displayed()
    find(browser, "summary").click()
    assert find(browser, ".reasoning").text == "<u>hm</u>"
    ask(browser, "More", scripted.script("</think>Yes"))
    assert [turn["content"] for turn in browser.execute_script("return sent.messages")] == ["<i>Hi</i>", markup, "More"]
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert fetched and all(url.startswith(scripted.url) for url in fetched)


def test_text_streams_until_stop_frees_the_request(browser, scripted):
    browser.get(scripted.url)
    ask(browser, "Hi", scripted.script("</think>" + "#" * 5000, delay=0.01), wait=False)
    shown = wait_for(lambda: find(browser, ".assistant .content").text)
    wait_for(lambda: len(find(browser, ".assistant .content").text) > len(shown))
    find(browser, "#stop").click()
    wait_for(lambda: find(browser, ".status").text.endswith("stopped"))
    scripted.wait_until_idle()
    find(browser, "#clear").click()
    ask(browser, "Again", scripted.script("</think>Yes"))
    assert browser.execute_script("return sent.messages") == [{"role": "user", "content": "Again"}]


def test_the_page_asks_for_the_key_and_shows_errors(browser, glm_folder):
    with serving(glm_folder, scripted=True, key="secret") as server:
        browser.get(server.url)
        wait_for(find(browser, "#key").is_displayed)
        ask(browser, "Hi", {})
        assert "API key" in find(browser, ".failed").text
        find(browser, "#key").send_keys("secret", Keys.TAB)
        wait_for(lambda: find(browser, "#model").text == MODEL)
        ask(browser, "", server.script("</think>Yes"))  # the message that failed is back in the box
        assert find(browser, ".assistant .content").text == "Yes"
