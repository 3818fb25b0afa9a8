"""What can be wrong with a config file."""


class ConfigError(ValueError):
    """A config file has a mistake. The message names the file and the key, and holds no secret."""
