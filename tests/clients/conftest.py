from pathlib import Path

import certifi
import pytest


@pytest.fixture(scope="session")
def _one_certificate(tmp_path_factory):
    end = "-----END CERTIFICATE-----"
    path = tmp_path_factory.mktemp("trust") / "one.pem"
    path.write_text(Path(certifi.where()).read_text(encoding="utf-8").partition(end)[0] + end)
    return str(path)


@pytest.fixture(autouse=True)
def _quick_clients(_one_certificate, monkeypatch):
    """Each new client loads every trusted certificate, which takes longer than its test."""
    monkeypatch.setenv("SSL_CERT_FILE", _one_certificate)
