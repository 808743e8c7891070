"""What a plugin's command is built from. Importing this imports nothing slow."""

from framework.apps.cli.flag_values import parse_adapters
from framework.apps.cli.flags import with_controller_flags, with_engine_flags, with_shared_flags
from framework.apps.cli.setup import Setup

__all__ = ["Setup", "parse_adapters", "with_controller_flags", "with_engine_flags", "with_shared_flags"]
