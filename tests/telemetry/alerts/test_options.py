import traceback
from datetime import timedelta

import pytest

from resilience import Callback, Slack, Stack, Webhook

URL = "https://hooks.example/canary"


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: Slack(None), "URL is missing"),
        (lambda: Slack(URL.encode()), "URL is missing"),
        (lambda: Slack(URL[8:]), "must start with https://"),
        (lambda: Slack(f"{URL} x"), "no spaces"),
        (lambda: Slack(URL.replace("example/", "example:")), "name a host"),
        (lambda: Slack(f"https://me:{URL[-6:]}@hooks.example"), "Authorization header"),
        (lambda: Slack(URL, events=["breaker_open"]), "Did you mean 'breaker_opened'"),
        (lambda: Slack(URL, events=[URL]), "no event named that"),
        (lambda: Slack(URL, events=[]), "nothing would be sent"),
        (lambda: Slack(URL, events=["slow_call"]), "give duration_above="),
        (lambda: Slack(URL, cost_above=-1), "cost_above must be"),
        (lambda: Slack(URL, secret=URL), "no option 'secret'"),
        (lambda: Webhook(URL, secret=""), "secret must be text"),
        (lambda: Webhook(URL, secret=[URL]), "secret must be text"),
        (lambda: Webhook(URL, secret="whsec_é"), "base64"),
        (lambda: Webhook(URL, headers={"A": f"{URL}\r\nB: c"}), "one line"),
        (lambda: Callback(URL), "not a str"),
        (lambda: Stack(alerts=[URL]), r"Slack\(url\)"),
        (lambda: Stack(alerts=[Slack]), "not a class"),
    ],
)
def test_a_mistake_is_named_and_shows_no_secret(build, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        build()

    shown = traceback.format_exception(caught.value)
    assert "canary" not in f"{shown} {caught.value.__context__}"


def test_a_destination_shows_no_secret():
    hook = Webhook(URL, secret="canary", headers={"Authorization": "canary"})
    changed = hook.changed(duration_above=timedelta(minutes=1))

    assert "canary" not in f"{hook} {changed!r} {hook.title} {hook.model_dump()} {vars(hook)}"
    assert (changed.url, changed.duration_above) == (hook.url, 60)
