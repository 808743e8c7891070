"""What a plugin's command is built from. Importing this imports nothing slow."""

from framework.apps.cli.flags import Setup, parse_adapters, with_controller_flags, with_engine_flags, with_shared_flags

__all__ = ["Setup", "parse_adapters", "with_controller_flags", "with_engine_flags", "with_shared_flags"]
