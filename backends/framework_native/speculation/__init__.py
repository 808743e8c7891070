"""Speculative decoding. A draft token counts only if the seeded sampler draws that very token, so no result changes."""
