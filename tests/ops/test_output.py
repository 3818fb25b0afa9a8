import io

import pytest
from rich.console import Console

from resilience.ops.output import Styled, Table

TENANT = "7d1f0c52-9a3e-4b7c-8f21-0e5d6c4b3a29"


@pytest.mark.parametrize("width", [30, 50, 60, 80, 120])
def test_a_narrow_terminal_cuts_no_figure_and_obeys_no_name(width):
    rows = [("monthly", TENANT, "$2,000.00", "49,981,970"), ("[b]x\x1b[2J", Styled(":ok:", "red"))]
    screen = io.StringIO()
    Console(file=screen, width=width).print(Table(("Budget", "For", ">Limit", ">Left"), rows))
    shown = screen.getvalue()
    assert all(word in shown for word in ("monthly", "$2,000.00", "49,981,970", ":ok:"))
    assert r"[b]x\x1b[2J" in shown
    assert TENANT[-5:] in "".join(shown.split())
    assert max(map(len, shown.splitlines())) <= width
