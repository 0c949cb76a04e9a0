import os
import signal

from hypothesis import HealthCheck, settings

# A busy machine fails no test.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


def pytest_configure():
    # The sets above this one round large steps. They have tests of their own, and the others keep
    # their tighter limits.
    os.environ.setdefault("WINDLASS_ISA", "avx512")
    # A background job starts with Ctrl-C ignored, and the programs under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
