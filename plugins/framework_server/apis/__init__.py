"""One handler for each API: it reads that API's request, and formats its response and its stream events."""
