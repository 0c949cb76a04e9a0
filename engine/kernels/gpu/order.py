"""Launches that leave the stream's one order. In a graph, they become its edges."""

from engine.kernels.gpu.launch import Launch


class Aside(Launch):
    """Starts after the launches before it, and runs beside those that follow."""


class Joining(Launch):
    """Also waits for what runs aside. So does the end of any list of launches."""
