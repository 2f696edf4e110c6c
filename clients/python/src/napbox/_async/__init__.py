"""One of the two clients, which differ only in how they wait."""
