import pytest

from adk_runctx._calls import retries


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0.001)


@pytest.fixture
def endless_waits(monkeypatch):
    """Only a stop can end these."""
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 3600)
    monkeypatch.setattr(retries, "LONGEST_WAIT_SECONDS", 3600)
