"""The HTTP server. Each API dialect translates to and from one request type, `Generation`."""
