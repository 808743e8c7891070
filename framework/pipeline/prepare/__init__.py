"""From what a caller wrote to a `PreparedRequest`."""
