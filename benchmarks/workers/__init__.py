"""One subprocess program per Python engine. Each imports only its own engine, so it runs in that one's environment."""
