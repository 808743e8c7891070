"""Images. transformers runs the vision tower, and its features enter the decoder as embeddings."""
