"""Timing any engine on a few fixed workloads. Importing this package imports nothing."""
