"""The log of one location, its writer, and the catalog of both locations."""
