# scripts/generate-clients writes this file from its namesake in _async.
"""One of the two clients, which differ only in how they wait."""
