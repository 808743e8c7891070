"""The threads and event loops that backends run on."""
