"""Guessing tokens ahead. A guess counts only if the seeded sampler draws that very token, so no result changes."""
