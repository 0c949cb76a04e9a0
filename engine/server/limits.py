"""What the server refuses to go beyond. docs/server.md states the same figures."""

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
DEFAULT_MAX_QUEUE = 256
MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOP_LOGPROBS = 20
MAX_STORED_BYTES = 64 << 20
# For all the images that one request names by URL.
MAX_FETCHED_BYTES, FETCH_SECONDS = 32 << 20, 20.0
MAX_REDIRECTS = 3
# On Windows, `select` takes at most 512 sockets.
MAX_CONNECTIONS = 500
# For a connection to send its next request, or the next piece of a body.
IDLE_SECONDS = 75.0
KEEP_ALIVE_SECONDS = 5.0
