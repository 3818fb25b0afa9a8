"""Prometheus metrics: counted from records, or read from the store at each scrape."""
