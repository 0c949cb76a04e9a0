import errno
import os

import pytest

from engine.terminal import entry


@pytest.mark.parametrize(("winerror", "status"), [(None, 141), (1455, 1)])
def test_an_error_of_windows_does_not_pass_for_a_closed_pipe(winerror, status, capfd):
    def main():
        error = OSError(errno.EINVAL, "The paging file is too small")
        error.winerror = winerror
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "dup2", lambda descriptor, _: os.close(descriptor))
        with pytest.raises(SystemExit) as ended:
            entry.run(main)
    assert ended.value.code == status
    assert ("paging file" in capfd.readouterr().err) == (status == 1)
