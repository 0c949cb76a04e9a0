"""Users keep cache folders across releases. These figures change only together with a migration."""

from dataclasses import replace

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.disk_cache import DiskCache
from engine.runtime.fingerprint import digest_of
from engine.runtime.prefix_tree import Node, pack
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.tiny_models import FAMILIES, tiny_model


def decoder_of(family, folder):
    return build_decoder(open_checkpoint(str(tiny_model(family).write_safetensors(folder))))


def name_of(decoder):
    return digest_of(decoder, lambda path: b"").hex()[:12]


@pytest.mark.parametrize(
    ("family", "name", "weighted_sum"),
    [("qwen3_moe", "4560650bc6a5", 171.2), ("deepseek_v3", "9ddc400a677c", -44.0)],
)
def test_a_model_keeps_its_name_and_the_layout_of_its_pages(tmp_path, family, name, weighted_sum):
    decoder = decoder_of(family, tmp_path)
    runner = ModelRunner(decoder, Plan(64, ThreadPlan(1), step_tokens=64))
    runner.step([Span(tuple(range(40, 104)), 0, range(1), 1)])
    page = runner.read_page(0).view(np.float16)

    assert name_of(decoder) == name
    assert page @ np.sin(np.arange(len(page)) ** 2) == pytest.approx(weighted_sum, abs=0.5)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_counts_towards_the_name(tmp_path, family):
    decoder = decoder_of(family, tmp_path)
    assert name_of(decoder) != name_of(replace(decoder, blocks=decoder.blocks[:-1]))


def test_a_file_keeps_its_path_and_header(tmp_path):
    disk = DiskCache(tmp_path, b"setup", 4, 1 << 20)
    disk.write(Node(None, b"", disk.identity).add_child(pack([7, 8])), np.uint8([1, 2, 3, 4]))
    disk.drain()

    (path,) = tmp_path.rglob("*.kv")
    assert (path.parent.name[:12], path.name[:12]) == ("89b87df39537", "1b4d66e4cfb4")
    header = b"WLKV0001\x08\0\0\0\x07\0\0\0\x08" + bytes(251) + b"\x11\xad\x07\x1d"
    assert path.read_bytes() == header + b"\1\2\3\4"
