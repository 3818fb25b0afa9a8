"""Reads a stack from a TOML or YAML file."""

from resilience.config.config import Config, read_config
from resilience.config.problems import ConfigError

__all__ = ["Config", "ConfigError", "read_config"]
