"""Embedding models, classifiers and rerankers: what their files say, their inputs, and pooling their outputs."""
