"""A worker's entry point where there are several machines."""

from engine.parallel.process import connect_to_parent

if __name__ == "__main__":
    parent = connect_to_parent()

    from engine.hosts.serving import serve_machine

    serve_machine(parent)
