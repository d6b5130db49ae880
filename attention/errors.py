"""The error for settings that cannot work."""


class ConfigError(ValueError):
    """A mistake in a model's or a run's settings. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    """Raise a `ConfigError` unless the condition holds."""
    if not condition:
        raise ConfigError(message)


class PluginError(ConfigError):
    """A plugin's own code failed as it was imported. `__cause__` holds that error and its traceback."""
