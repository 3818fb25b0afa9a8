"""Measures this library beside its rivals, and prints Markdown tables."""

import argparse
import multiprocessing
import os
import platform
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from tests import loopback
from tests.bench.report import print_section
from tests.servers import redis_program

SECTIONS = (
    "added-time",
    "breakdown",
    "round-trips",
    "throughput",
    "router",
    "clients",
    "prompts",
    "streams",
    "imports",
    "behaviour",
    "tenants",
    "scale",
    "history",
    "agents",
)
PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
LIBRARIES = ("openai", "litellm", "redis", "tenacity", "pybreaker", "limits")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"by default all: {', '.join(SECTIONS)}")
    parser.add_argument("--quick", action="store_true", help="fewer samples and smaller data")
    parser.add_argument("--write", action="store_true", help=f"update docs/{PAGE.name} too")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is named {unknown.pop()}. Choose from: {', '.join(SECTIONS)}")
    loopback.clean_environment()
    texts, failed = {"machine": machine()}, []
    if options.quick:
        texts["machine"] += "\nA quick run: its few samples show only that each section works."
    print(texts["machine"], end="\n\n", flush=True)
    for name in options.sections or SECTIONS:
        print(f"## {name}\n", flush=True)
        try:
            texts[name] = in_own_process(name, options.quick)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    results = re.findall(r"\| (met|short) +\|$", "\n".join(texts.values()), re.MULTILINE)
    if results:
        print(f"Goals met: {results.count('met')} of {len(results)}.")
    if options.write:
        PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), texts), encoding="utf-8")
    sys.exit(f"These sections failed: {', '.join(failed)}." if failed else 0)


def machine():
    cpu_info = Path("/proc/cpuinfo")
    named = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    banner = subprocess.check_output([redis_program(), "-v"], text=True)
    server = " ".join(re.match(r"(.*?) v=(\S+)", banner).groups())
    return (
        f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}, "
        f"{platform.system()}, Python {platform.python_version()}, {server}.\n"
        f"{', '.join(f'{name} {version(name)}' for name in LIBRARIES)}."
    )


def in_own_process(name, quick):
    """So that no section inherits another's imports, threads or garbage."""
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        os.environ["RESILIENCE_STORE"] = f"sqlite:///{folder}/store.db"
        os.environ["RESILIENCE_HISTORY"] = f"sqlite:///{folder}/history.db"
        os.environ["XDG_STATE_HOME"] = folder
        return pool.submit(print_section, name, quick).result()


def with_tables(page, texts):
    """A section's tables lie between `<!-- name -->` and `<!-- end -->`."""

    def fill(match):
        name = match[1]
        return f"<!-- {name} -->\n{texts[name]}\n<!-- end -->" if name in texts else match[0]

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    main()
