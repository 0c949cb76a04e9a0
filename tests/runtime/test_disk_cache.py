import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.runtime import disk_cache
from engine.runtime.disk_cache import SUBFOLDER, open_folder
from engine.runtime.requests import Request
from tests.runtime.harness import GREEDY, Harness, disk_in, text

FILE_BYTES = 8192 + 600  # as counted, and a little more


def cost_in_a_new_process(folder, prompt, **disk):
    harness = Harness(disk=disk_in(folder, **disk))
    cost = harness.prompt_cost(prompt)
    harness.cache.save_all()
    return cost


def files(folder):
    return sorted(folder.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("length", [5, 64, 65, 300])
def test_a_prompt_is_read_once_for_each_model(tmp_path, length):
    costs = [
        cost_in_a_new_process(tmp_path, text(0, length), identity=model)
        for model in (b"one", b"one", b"two", b"one")
    ]
    assert costs == [length, 1, length, 1]


def test_a_branch_reuses_all_up_to_where_it_parts(tmp_path):
    for seed in 1, 2:
        cost_in_a_new_process(tmp_path, text(0, 70) + text(seed, 100))
    assert cost_in_a_new_process(tmp_path, text(0, 70) + text(2, 100)[:30] + text(9, 9)) == 9


def test_another_format_is_passed_over(tmp_path, monkeypatch):
    cost_in_a_new_process(tmp_path, text(0, 100))
    monkeypatch.setattr(disk_cache, "FORMAT", b"WLKV9999")
    assert cost_in_a_new_process(tmp_path, text(0, 100)) == 100


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.integers(0, 3),
    st.sampled_from(["flip", "cut", "zero", "delete", "swap", "folder"]),
    st.integers(0, 527),
)
def test_a_damaged_file_costs_only_time(number, harm, at):
    with TemporaryDirectory() as name:
        folder, prompt = Path(name), text(0, 250)
        cost_in_a_new_process(folder, prompt)
        path, other = files(folder)[number], files(folder)[number - 1]
        data = path.read_bytes()
        path.write_bytes(
            {
                "flip": data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :],
                "cut": data[:at],
                "swap": other.read_bytes(),
            }.get(harm, bytes(len(data)))
        )
        if harm in ("delete", "folder"):
            path.unlink()
        if harm == "folder":
            path.mkdir()
        assert cost_in_a_new_process(folder, prompt) == 250 - 64 * number
        if harm != "folder":
            assert cost_in_a_new_process(folder, prompt) == 1


def test_the_limit_holds_and_takes_the_ends_of_the_least_recent_first(tmp_path):
    limit = {"most_bytes": 12 * FILE_BYTES}
    mine = open_folder(tmp_path) / "notes.txt"
    mine.write_text("not the cache's", "utf-8")
    for seed in 0, 1, 0, 2:
        cost_in_a_new_process(tmp_path, text(seed, 250), **limit)
        assert len(files(tmp_path)) <= 12
    assert [cost_in_a_new_process(tmp_path, text(seed, 250)) for seed in (0, 2)] == [1, 1]
    assert cost_in_a_new_process(tmp_path, text(1, 250)) in (250 - 128, 250 - 192)
    assert mine.exists()


def test_two_writers_share_a_folder_and_its_limit(tmp_path):
    def serve(first):
        harness = Harness(256, disk=disk_in(tmp_path, most_bytes=20 * FILE_BYTES))
        for seed in range(first, first + 20):
            harness.prompt_cost(text(seed % 8, 200))
            harness.cache.save_all()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(serve, (0, 1)))
    assert 8 <= len(files(tmp_path)) <= 20


def test_pages_are_saved_while_a_prompt_is_still_being_read(tmp_path):
    harness = Harness(disk=(disk := disk_in(tmp_path)), step_tokens=64)
    harness.add(Request(text(0, 900), GREEDY))
    harness.run(5)
    disk.drain()
    assert cost_in_a_new_process(tmp_path, text(0, 900)) == 900 - 4 * 64


def test_a_stopped_disk_holds_up_no_reply_and_gathers_no_pages(tmp_path):
    harness, moving = Harness(disk=(disk := disk_in(tmp_path))), threading.Event()
    disk._jobs.put(moving.wait)
    for seed in range(10):
        harness.prompt_cost(text(seed, 900), 20)
    assert disk._jobs.qsize() < 30
    moving.set()
    harness.cache.save_all()


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    harness = Harness(disk=disk_in(tmp_path))
    for _ in range(2):
        harness.prompt_cost(text(0, 200))
        harness.cache.save_all()
        shutil.rmtree(tmp_path / SUBFOLDER, ignore_errors=True)
    for _ in range(2):  # one use finds the files gone, and by the next they are written again
        harness.prompt_cost(text(0, 200))
        harness.cache.save_all()
    assert cost_in_a_new_process(tmp_path, text(0, 200)) == 1


def test_unsound_kv_leaves_the_disk_too(tmp_path):
    harness = Harness(disk=disk_in(tmp_path))
    harness.prompt_cost(text(0, 200))
    harness.cache.save_all()
    harness.runner.step = lambda spans: np.full((1, 16), np.nan, np.float32)
    harness.add(Request(text(0, 200), GREEDY))
    harness.run()
    harness.cache.save_all()
    assert cost_in_a_new_process(tmp_path, text(0, 200)) == 200


def test_only_its_owner_can_open_the_folder(tmp_path):
    (tmp_path / SUBFOLDER).mkdir(0o777)
    folder = open_folder(tmp_path)
    if not psutil.WINDOWS:
        assert folder.stat().st_mode & 0o777 == 0o700
    elif listing := subprocess.run(["icacls", folder], capture_output=True, check=False).stdout:
        assert listing.count(b":(") == 1
    else:
        pytest.skip("Wine's icacls lists nothing")


@pytest.mark.parametrize("obstacle", ["file", "link"])
def test_what_is_not_a_folder_of_our_own_is_refused(tmp_path, obstacle):
    if obstacle == "file":
        (tmp_path / SUBFOLDER).touch()
    elif psutil.WINDOWS:
        pytest.skip("links take a privilege")
    else:
        (tmp_path / SUBFOLDER).symlink_to(tmp_path)
    with pytest.raises(EngineError, match="Give --cache-dir a folder of your own"):
        open_folder(tmp_path)
