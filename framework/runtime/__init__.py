"""Engines: loading one, starting requests on it, and the loops that backends run on."""
