"""What callers and engines agree on: requests, responses, options and errors."""
