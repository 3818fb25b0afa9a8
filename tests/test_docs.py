"""Runs the `python` blocks of README.md and of every page under docs/.

- A page's blocks run in order, in one namespace, in an empty temporary folder. Top-level `await`
  is allowed, and all of a page's awaits share one event loop.
- The OpenAI, Azure, Anthropic, Gemini and Bedrock SDKs and litellm reach a `FakeProvider` through
  their environment variables, with dummy keys, so a block can say `OpenAI()`. Every model answers
  "Hello from the fake provider.", for 10 tokens in and 5 out. A block that needs anything else
  starts a `FakeProvider` of its own.
- `redis://localhost:6379` becomes the suite's Redis, emptied for each page. The default store and
  history lie in a temporary folder. `SLACK_WEBHOOK_URL` and `WEBHOOK_URL` are set, and accept.
- A block of any language with a title, such as ```toml title="resilience.toml", is also written
  to that file, for later blocks to read.
- A block that defines `test_` functions is also run by pytest as a file of its own, so it needs
  its own imports.
- Stacks left in the namespace are closed at the end. No block can be skipped.
"""

import ast
import asyncio
import contextvars
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import resilience
from resilience.testing import Reply

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])


def fences(text):
    return [token for token in MarkdownIt().parse(text) if token.type == "fence"]


def is_python(fence):
    return fence.info.split()[:1] == ["python"]


@pytest.fixture
def run_page(provider, redis_store, tmp_path, monkeypatch):
    provider.always(lambda request: Reply(body="ok") if request.path == "/webhook" else Reply())
    for name in ("SLACK_WEBHOOK_URL", "WEBHOOK_URL"):
        monkeypatch.setenv(name, f"{provider.url}/webhook")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # A real module, because dataclasses, pydantic and pickle look classes up by theirs.
    module = types.ModuleType("docs_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def run(page):
        text = page.read_text(encoding="utf-8").replace("redis://localhost:6379", redis_store)
        context = contextvars.copy_context()
        with asyncio.Runner() as runner:
            for fence in fences(text):
                if title := re.search(r'title="([^"]+)"', fence.info):
                    Path(title[1]).write_text(fence.content, encoding="utf-8")
                if is_python(fence):
                    result = context.run(eval, compile_block(page, fence), vars(module))
                    if inspect.iscoroutine(result):
                        runner.run(result, context=context)
                    run_tests_in(fence.content)

    yield run
    for value in list(vars(module).values()):
        if type(value) is getattr(resilience, "Stack", None):
            value.close()


def compile_block(page, fence):
    """Padded, so that a traceback shows the page's own lines."""
    source = "\n" * (fence.map[0] + 1) + fence.content
    return compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def run_tests_in(source):
    if re.search(r"^(async )?def test_", source, re.MULTILINE):
        Path("test_block.py").write_text(source, encoding="utf-8")
        command = [sys.executable, "-B", "-m", "pytest", "--asyncio-mode=auto", "test_block.py"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(is_python, fences(page.read_text(encoding="utf-8"))))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_examples_run(page, run_page):
    run_page(page)


def test_blocks_share_a_namespace_and_reach_the_test_servers(
    run_page, provider, redis_server, tmp_path
):
    page = tmp_path / "page.md"
    page.write_text(
        '```text title="model.txt"\ngpt-4o\n```\n'
        "```python\nimport openai, pathlib, redis\nclient = openai.AsyncOpenAI()\n"
        "model = pathlib.Path('model.txt').read_text().strip()\n```\n"
        "```python\nreply = await client.responses.create(model=model, input='hi')\n"
        "await client.close()\n"
        "redis.from_url('redis://localhost:6379').set('said', reply.output_text)\n```\n"
    )
    run_page(page)
    assert provider.count("gpt-4o") == 1
    assert redis_server.client().get("said") == b"Hello from the fake provider."


def test_a_broken_block_fails_at_its_line(run_page, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n```python\nx = 0\n1 / x\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page)
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 5)
