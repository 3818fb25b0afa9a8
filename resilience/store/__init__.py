"""Runs Lua scripts on Redis or on the embedded store, and keeps a worker's leases."""
