"""JSON schemas: what a grammar can hold of one, and checking the rest afterwards."""
