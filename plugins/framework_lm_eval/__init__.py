"""The plugin's entry point. It imports nothing heavy."""
