"""From a backend's tokens to chunks and a response."""
