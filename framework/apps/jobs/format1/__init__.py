"""The rules of jobs that were begun in format 1. Only such a job uses them, so that all its rows are made alike."""
