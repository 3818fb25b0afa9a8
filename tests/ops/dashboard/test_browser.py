"""The dashboard in headless Chromium."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from resilience import Breaker, Budget, CircuitOpenError, History, Retry
from resilience.ops.dashboard import dashboard_app
from resilience.testing import Reply
from tests.browser import chromium, served, use_theme
from tests.calls import DIMES, dime

TOKEN = "a-long-enough-token"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        browser.implicitly_wait(20)
        yield browser


@pytest.fixture
def stack(make_local_stack, call, provider):
    layers = Retry(base=0.001), Breaker(), Budget(daily=1)
    stack = make_local_stack(*layers, history=History(replies=True), **DIMES)
    provider.always(dime(text="<b>Bold</b>"))
    provider.script(Reply(status=503))
    with stack.run("nightly"):
        call(stack, tenant="acme", agent="support")
    call(stack, "b", tenant="globex")
    return stack


@pytest.fixture
def address(stack, browser):
    with served(dashboard_app(stack, token=TOKEN)) as address:
        browser.get(f"{address}/style.css")
        browser.delete_all_cookies()
        yield address


def find(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return [each.text for each in browser.find_elements(By.CSS_SELECTOR, selector)]


def press(browser, *keys):
    """Type keys that lead to another page, and wait for it."""
    browser.execute_script("window.isOld = true")
    ActionChains(browser).send_keys(*keys).perform()
    loaded = "return !window.isOld && document.readyState == 'complete'"
    WebDriverWait(browser, 30, 0.05).until(lambda _: browser.execute_script(loaded))


def tab_to(browser, selector):
    target = find(browser, selector)
    for _ in range(60):
        ActionChains(browser).send_keys(Keys.TAB).perform()
        if browser.switch_to.active_element == target:
            return
    raise AssertionError(f"The keyboard cannot reach {selector}.")


def test_sign_in_filter_and_open_a_trace_by_keyboard(browser, address):
    browser.get(address)
    find(browser, "[name=token]").click()
    press(browser, "a guess", Keys.ENTER)
    assert find(browser, "[role=alert]").text == "That is not the token."
    find(browser, "[name=token]").click()
    press(browser, TOKEN, Keys.ENTER)
    assert (find(browser, "#cost").text, len(texts(browser, ".chart"))) == ("$0.20", 3)

    tab_to(browser, "nav [href='/calls']")
    press(browser, Keys.ENTER)
    assert len(texts(browser, "#calls tbody tr")) == 2
    tab_to(browser, "[name=tenant]")
    press(browser, "acme", Keys.ENTER)
    [row] = texts(browser, "#calls tbody tr")
    assert "2 attempts" in row

    tab_to(browser, "#calls a")
    press(browser, Keys.ENTER)
    steps = [each.splitlines()[0] for each in texts(browser, ".step")]
    assert steps == ["run nightly", "call a", "attempt a", "attempt a"]
    assert "<b>Bold</b>" in find(browser, "pre").text


def test_open_and_close_a_breaker(browser, address, stack, call):
    browser.get(f"{address}/breakers?token={TOKEN}")
    assert browser.current_url == f"{address}/breakers"

    tab_to(browser, "[aria-label='Open a']")
    press(browser, Keys.ENTER)
    assert texts(browser, "#breakers .badge") == ["open", "closed"]
    with pytest.raises(CircuitOpenError):
        call(stack)

    tab_to(browser, "[aria-label='Close a']")
    press(browser, Keys.ENTER)
    assert call(stack).status == "success"
    assert texts(browser, "#audit td:nth-child(3)") == ["breakers close", "breakers open"]


def test_every_page_fits_a_phone_in_both_themes_and_loads_only_its_style(browser, address):
    browser.get(f"{address}/?token={TOKEN}")
    browser.get_log("browser")
    browser.set_window_size(420, 900)
    backgrounds = set()
    try:
        for path in ("", "calls", "runs", "agents", "agent?name=support", "budgets", "breakers"):
            browser.get(f"{address}/{path}")
            for theme in ("light", "dark"):
                use_theme(browser, theme)
                backgrounds.add(find(browser, "body").value_of_css_property("background-color"))
            overflow, loaded = browser.execute_script(
                "return [document.documentElement.scrollWidth - innerWidth,"
                "performance.getEntriesByType('resource').map(each => each.name)]"
            )
            assert (overflow <= 0, loaded) == (True, [f"{address}/style.css"]), path
    finally:
        browser.set_window_size(1280, 900)

    assert len(backgrounds) == 2
    assert browser.get_log("browser") == []
