"""Speed of the native engine beside its peers, from one interleaved run."""
