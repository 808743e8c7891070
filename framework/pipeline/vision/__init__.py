"""A request's images: as data URLs, as pixels, and as places among its tokens."""
