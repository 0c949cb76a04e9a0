import os
import signal


def pytest_configure():
    # AMX rounds to bfloat16. It has tests of its own, and the others keep their tighter limits.
    os.environ.setdefault("WINDLASS_ISA", "avx512")
    # A background job starts with Ctrl-C ignored, and the programs under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
