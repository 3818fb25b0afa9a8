import os
import subprocess
import sys


def test_store_and_history_are_the_tests_own(resilience_store, tmp_path_factory):
    prefix = f"sqlite:///{tmp_path_factory.getbasetemp()}"
    assert os.environ["RESILIENCE_STORE"] == resilience_store
    assert resilience_store.startswith(prefix)
    assert os.environ["RESILIENCE_HISTORY"].startswith(prefix)


def loaded_by(module):
    code = f"import sys, {module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_loading_the_plugin_imports_nothing_of_ours():
    assert not {"resilience", "budgets", "pydantic"} & loaded_by("_resilience_pytest_plugin")


def test_the_package_needs_neither_pytest_nor_an_sdk():
    heavy = {"pytest", "openai", "anthropic", "google.genai", "boto3", "litellm"}
    assert not heavy & loaded_by("resilience.testing")
