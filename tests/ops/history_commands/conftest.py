from tests.histories import call, history_url, keeping

__all__ = ["call", "history_url", "keeping"]
