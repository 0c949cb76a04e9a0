"""One model on several machines, each with a run of its blocks."""
