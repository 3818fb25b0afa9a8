"""One request for a page, and how the page is made."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from budgets.ledger import show_amount
from resilience.history.plain import encodable
from resilience.ops.dashboard.access import FORM_COOKIE, base_path, set_cookie
from resilience.ops.history_commands import wording
from resilience.ops.views import scope_words
from resilience.stack import Stack

MAX_SHOWN = 100_000
"""Characters of a request or a reply."""

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _pretty(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    more = "\n… `resilience calls show` has the rest." if len(text) > MAX_SHOWN else ""
    return text[:MAX_SHOWN] + more


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"words": wording, "amount": show_amount, "scope_words": scope_words}
_templates.filters["pretty"] = _pretty


@dataclass
class Visit:
    request: Request
    stack: Stack
    can_sign_out: bool
    user: str | None = None
    form: dict[str, str] = field(default_factory=dict)

    @property
    def base(self) -> str:
        return base_path(self.request)

    @property
    def is_reading(self) -> bool:
        return self.request.method != "POST"

    @property
    def query(self) -> dict[str, str]:
        """A form's empty fields are left out."""
        return {name: text for name, text in self.request.query_params.items() if text}

    @property
    def address(self) -> str:
        return self.url(self.request.scope["path"].removeprefix(self.base), self.query)

    def url(self, path: str, query: dict[str, Any] | None = None, **changes: Any) -> str:
        given = {k: v for k, v in ((query or {}) | changes).items() if v not in (None, "")}
        encoded = urlencode(given, errors="replace")
        return self.base + quote(path, errors="replace") + (encoded and f"?{encoded}")

    def redirect(self, path: str) -> Response:
        return RedirectResponse(self.base + path, 303, _HEADERS)

    def page(self, name: str, status: int = 200, /, **values: Any) -> Response:
        known_key = self.request.cookies.get(FORM_COOKIE)
        form_key = known_key or secrets.token_urlsafe(24)
        html = _templates.get_template(f"{name}.html").render(
            visit=self,
            url=self.url,
            form_key=form_key,
            namespace_name=self.stack._setup.namespace.name,
            status_code=status,
            **values,
        )
        response = HTMLResponse(encodable(html), status, _HEADERS)
        if not known_key:
            set_cookie(self.request, response, FORM_COOKIE, form_key)
        return response
