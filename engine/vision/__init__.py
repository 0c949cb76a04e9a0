"""Images: from a file's bytes to pixels in the front, and from pixels to features in rank 0."""
