"""The chat page in Chromium."""

import os
import re
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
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
# Whether all of the element is inside the viewport, with nothing over it and none of its text scrolled away.
IN_VIEW = """
const element = arguments[0], { top, left, bottom, right } = element.getBoundingClientRect();
return bottom > top && top >= 0 && left >= 0 && bottom <= innerHeight && right <= innerWidth
  && element.scrollHeight <= element.clientHeight + 1
  && element.contains(document.elementFromPoint((left + right) / 2, (top + bottom) / 2));
"""
WHOLE = ("html", "main")  # neither may scroll sideways
DESKTOP, PHONE, PHONE_ON_ITS_SIDE = (1280, 800), (320, 568), (568, 320)


def open_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for name in ["headless", "disable-gpu", *QUIET, *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{name}")
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


@pytest.fixture(scope="module")
def chromium():
    with open_browser() as driver:
        yield driver


@pytest.fixture
def browser(chromium):
    """A new tab, for a tab remembers its chat."""
    first = chromium.current_window_handle
    chromium.switch_to.new_window("tab")
    resize(chromium, DESKTOP)
    yield chromium
    errors = [entry for entry in chromium.get_log("browser") if entry["source"] in ("javascript", "security")]
    chromium.close()
    chromium.switch_to.window(first)
    assert not errors


def load(browser, url=None):
    """Without a URL, reloads. Waits until the new page's script has run."""
    browser.execute_script("window.isOld = true")
    browser.get(url) if url else browser.refresh()
    try:
        wait_for(lambda: browser.execute_script("return !window.isOld && typeof ask === 'function'"))
    except AssertionError:
        pytest.fail(f"{browser.current_url} did not load: {browser.page_source[:500]}")


def resize(browser, size):
    metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def in_view(browser, *selectors):
    fits = all(find(browser, name).get_property("scrollWidth") <= find(browser, name).rect["width"] for name in WHOLE)
    return fits and all(browser.execute_script(IN_VIEW, find(browser, selector)) for selector in selectors)


def texts(browser, selector=".content"):
    """By default, the chat as it is on the screen."""
    return [element.text for element in browser.find_elements(By.CSS_SELECTOR, selector)]


def sent(browser):
    return [message["content"] for message in browser.execute_script("return sent.messages")]


def draft(browser):
    return find(browser, "#input").get_property("value")


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)[-1]


def ask(browser, text, extra, wait=True):
    browser.execute_script(SCRIPTED_FETCH, extra)
    find(browser, "#input").send_keys(text, Keys.ENTER)
    if wait:
        wait_for(find(browser, "#send").is_displayed)


def test_markup_stays_text_and_reasoning_is_folded(browser, scripted):
    markup = "<img src=x onerror=\"document.title='run'\"> <b>bold</b>\n  & <script>document.title='run'</script>"
    load(browser, scripted.url)
    wait_for(lambda: find(browser, "#model").text == MODEL)
    ask(browser, "<i>Hi</i>", scripted.script(f"<u>hm</u></think>{markup}", delay=0.002))
    assert find(browser, ".user").text == "<i>Hi</i>" and find(browser, ".assistant .content").text == markup
    assert browser.title == "latentserve" and not browser.find_elements(By.CSS_SELECTOR, "main :is(img, b, i, u)")
    assert re.fullmatch(r"\d+ tokens · [\d.]+ tokens/s", find(browser, ".status").text)
    assert not find(browser, ".reasoning").is_displayed()
    find(browser, "summary").click()
    assert find(browser, ".reasoning").text == "<u>hm</u>"
    ask(browser, "More", scripted.script("</think>Yes"))
    assert sent(browser) == ["<i>Hi</i>", markup, "More"]
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert fetched and all(url.startswith(scripted.url) for url in fetched)


def test_text_streams_until_stop_frees_the_request(browser, scripted):
    load(browser, scripted.url)
    ask(browser, "Hi", scripted.script("</think>" + "#" * 5000, delay=0.01), wait=False)
    shown = wait_for(lambda: find(browser, ".assistant .content").text)
    wait_for(lambda: len(find(browser, ".assistant .content").text) > len(shown))
    find(browser, "#stop").click()
    wait_for(lambda: find(browser, ".status").text.endswith("stopped"))
    scripted.wait_until_idle()
    find(browser, "#clear").click()
    ask(browser, "Again", scripted.script("</think>Yes"))
    assert browser.execute_script("return sent.messages") == [{"role": "user", "content": "Again"}]


def test_an_error_is_in_view_after_900_lines(browser, server):
    load(browser, server.url)
    lines = "\n".join(f"line {number}" for number in range(900))
    for size in (DESKTOP, PHONE, PHONE_ON_ITS_SIDE):
        resize(browser, size)
        browser.execute_script("arguments[0].value = arguments[1]", find(browser, "#input"), lines)
        ask(browser, "", {})
        assert "maximum context length" in find(browser, "#reason").text
        assert in_view(browser, "#reason", "#retry", "#send", "#clear")
        assert texts(browser) == [] and draft(browser) == lines


def test_the_screen_and_the_history_agree_after_a_stop_or_a_double_click(browser, scripted):
    load(browser, scripted.url)
    browser.execute_script("window.realFetch = fetch")
    browser.execute_script("fetch = (_, { signal }) => new Promise((_, reject) => (signal.onabort = reject))")
    find(browser, "#input").send_keys("First", Keys.ENTER, "next")  # a request that waits for its first word
    ActionChains(browser).double_click(find(browser, "#stop")).perform()
    wait_for(find(browser, "#send").is_displayed)
    assert texts(browser) == [] and draft(browser) == "First\n\nnext" and not find(browser, "#problem").is_displayed()
    browser.execute_script(SCRIPTED_FETCH, scripted.script("</think>Yes", delay=0.1))
    ActionChains(browser).double_click(find(browser, "#send")).perform()
    wait_for(find(browser, "#send").is_displayed)
    assert texts(browser) == ["First\n\nnext", "Yes"]
    ask(browser, "Think", scripted.script("#" * 5000, delay=0.01), wait=False)
    wait_for(find(browser, "summary").is_displayed)
    find(browser, "#stop").click()
    wait_for(find(browser, "#send").is_displayed)
    ask(browser, "Last", scripted.script("</think>No"))
    assert [*sent(browser), "No"] == texts(browser) == ["First\n\nnext", "Yes", "Think", "", "Last", "No"]


def test_a_reload_keeps_the_chat_and_the_draft(browser, scripted):
    load(browser, scripted.url)
    ask(browser, "<b>Hi</b>", scripted.script("hm</think>Yes"))
    ask(browser, "More", scripted.script("</think>" + "#" * 5000, delay=0.01), wait=False)
    shown = wait_for(lambda: find(browser, ".assistant .content").text)
    find(browser, "#input").send_keys("half a thou")
    load(browser)
    *earlier, cut = texts(browser)
    assert earlier == ["<b>Hi</b>", "Yes", "More"] and cut.startswith(shown) and draft(browser) == "half a thou"
    scripted.wait_until_idle()
    ask(browser, "ght", scripted.script("</think>Yes"))
    assert sent(browser) == [*earlier, cut, "half a thought"]
    find(browser, "#clear").click()
    load(browser)
    assert texts(browser) == [] and draft(browser) == ""


def test_fenced_code_is_a_block_and_stays_text(browser, scripted):
    code = "if a:\n    print('<b>" + "wide " * 40 + "</b>')\n\nend"
    reply = f"Try:\n```python\n{code}\n```\n\n```not a fence```\n1. So\n   ````md\n   ```\n   ````\n~~~\nstill open"
    resize(browser, PHONE)
    load(browser, scripted.url)
    ask(browser, "Hi", scripted.script(f"</think>{reply}", delay=0.002))
    assert texts(browser, "pre") == [code, "```", "still open"]
    assert texts(browser, ".assistant .content div") == ["Try:", "```not a fence```\n1. So", ""]
    assert "monospace" in find(browser, "pre").value_of_css_property("font-family")
    assert in_view(browser, ".status") and not texts(browser, "main b")
    ask(browser, "More", scripted.script("</think>Yes"))
    assert sent(browser)[1] == reply


def test_a_wrong_key_and_a_server_that_is_down_are_said_plainly(browser, glm_folder):
    resize(browser, PHONE)
    with serving(glm_folder, scripted=True, key="secret") as server:
        load(browser, server.url)
        wait_for(find(browser, "#key").is_displayed)
        ask(browser, "Hi", {})
        assert "API key" in find(browser, "#reason").text
        find(browser, "#key").send_keys("wrong’", Keys.ENTER)
        wait_for(lambda: find(browser, "#key-note").text == "This key is wrong.")
        assert in_view(browser, "h1", "#clear", "#key", "#key-note", "#reason", "#send")
        find(browser, "#key").send_keys(Keys.BACKSPACE * 6, " secret ", Keys.ENTER)
        wait_for(lambda: find(browser, "#model").text == MODEL)
        load(browser)  # keeps the key, and the message that failed is back in the box
        ask(browser, "", server.script("</think>" + "#" * 5000, delay=0.01), wait=False)
        wait_for(lambda: texts(browser)[-1])
        server.process.kill()
        wait_for(lambda: "ended before the reply" in find(browser, "#reason").text)
        assert texts(browser)[0] == "Hi" and texts(browser)[1].startswith("#")
    find(browser, "#retry").click()
    wait_for(lambda: "cannot be reached" in find(browser, "#reason").text)
    assert in_view(browser, "#reason", "#retry") and texts(browser) == [] and draft(browser) == "Hi"
    with serving(glm_folder, f"--port={server.url.rpartition(':')[2]}", scripted=True, key="secret") as server:
        browser.execute_script(SCRIPTED_FETCH, server.script("</think>Yes"))
        find(browser, "#retry").click()
        wait_for(lambda: texts(browser) == ["Hi", "Yes"])
        assert sent(browser) == ["Hi"] and not find(browser, "#problem").is_displayed()
