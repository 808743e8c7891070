"""`num_beams` and `best_of`, done above the backends with requests that any of them can run."""
