"""Each API's requests, read into a `Generation`, and its answers, written by a `Reply`."""
