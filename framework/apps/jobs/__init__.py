"""Resumable jobs over the rows of a file. Importing this package imports nothing."""
