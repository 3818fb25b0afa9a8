"""Reads a stack from a TOML or YAML file."""
