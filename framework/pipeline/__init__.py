"""What happens to a request on either side of a backend: from messages to ids, and from tokens to a reply."""
