"""Finding a model's files, and the memory and cores to run it."""
