"""Compile every kernel for each GeForce generation, with no GPU.

    python -m tests.gpu.compile_kernels [--full] [sm_86] [sm_89] [sm_120]

The short form takes the formats in turn. The full one compiles each kernel for each format.
"""

import itertools
import re
import sys

from engine.formats import FORMATS, TRELLIS_FORMATS
from engine.kernels.gpu.tiles import Tuning
from tests.gpu.cache_launches import cache_launches
from tests.gpu.catalogue import MODELS, Catalogue
from tests.gpu.offline import aim_at

CAPABILITIES = 86, 89, 120
SHARED_BYTES = 99 * 1024
# A product changes layout only for its results. A decoder that does so needs dozens of changes.
MOST_LAYOUT_CHANGES = 12
FORMATLESS = {"attention": 4096, "rows": None, "all_reduce": 3, "router": "F32", "ends": "Q4_K"}
# GLM-5's and glm5_next's.
WIDE_LATENTS = (192, 64, 256), (256, 0, 256)
PRODUCTS = "qkv", "gated", "experts"
# Each width once, with the codebooks in turn.
TRELLISES = [TRELLIS_FORMATS[bits, ("", "mcg", "mul1")[bits % 3]].name for bits in range(1, 9)]


def short_form(formats):
    for op, tokens in (
        ("output", 1),
        ("output", 4),
        ("output", 512),
        ("gated", 1),
        ("head", 1),
        ("gated", 4),
        ("head", 4),
        ("experts", 1),
        ("experts", 512),
    ):
        yield op, "qwen3-30b", tokens, next(formats)
    for op, detail in FORMATLESS.items():
        yield op, "widest", 512, detail
    yield "latent_attention", "r1", 512, 4096
    yield "wide_latents", "r1", 512, WIDE_LATENTS[0]
    yield "decoded_latents", "r1", 512, (5, 5)
    yield from ((op, "widest", 1, 4096) for op in ("pooled_indexer", "sparse_attention"))
    yield "compressed_attention", "r1", 1, 4096
    yield from (("delta_rule", "qwen3-30b", tokens, 128) for tokens in (1, 512))
    yield "column_decay", "qwen3-30b", 512, 128
    yield "streams", "qwen3-30b", 1, 4
    yield "attention", "widest", 1, FORMATLESS["attention"]
    yield "all_reduce", "qwen3-30b", 1, 2
    yield "trellis", "qwen3-30b", 512, "EXL3_3_MUL1"
    yield "experts", "gpt-oss", 1, "MXFP4"
    yield from (("router", "qwen3-30b", tokens, "BF16") for tokens in (1, 4))


def full_form():
    yield from (("wide_latents", "r1", 512, sizes) for sizes in WIDE_LATENTS)
    for tokens in 1, 4, 512:
        for op, format in itertools.product(PRODUCTS, [*FORMATS, *TRELLISES]):
            yield op, "qwen3-30b", tokens, format
        yield "latent_attention", "r1", tokens, 4096
        yield "windowed_attention", "gpt-oss", tokens, 128
        yield "wide_attention", "gemma4", tokens, 4096
        for model, bits in itertools.product(("qwen3-30b", "widest", "r1"), ((8, 8), (7, 4))):
            yield "quantised_attention", model, tokens, bits
        yield "column_decay", "qwen3-30b", tokens, 128
        yield "streams", "gemma4", tokens, 4
        yield from ((op, "r1", tokens, 4096) for op in ("indexer", "sparse_latent_attention"))
        yield "compressed_attention", "r1", tokens, 4096
        yield from ((op, "widest", tokens, 4096) for op in ("pooled_indexer", "sparse_attention"))
        for model in MODELS:
            format = "Q4_K" if MODELS[model].expert_inner % 256 == 0 else "MXFP4"
            yield from ((op, model, tokens, format) for op in PRODUCTS)
            yield from ((op, model, tokens, detail) for op, detail in FORMATLESS.items())


def check_that_a_stack_keeps_its_formats_apart(catalogue):
    """The compiler once ran Q6_K through Q4_K's product, which the interpreter cannot show."""

    def products(*formats):
        work = catalogue.linear(Tuning(), 1, 256, *((format, 32) for format in formats))
        return work.launches[0].compile().asm["ttir"].count("dp4a.")

    assert products("Q4_K", "Q6_K") == products("Q4_K") + products("Q6_K")


def check_that_wide_latents_compile_for_an_h100(catalogue):
    """Only there do its registers have a limit, which ptxas may refuse."""
    aim_at(90)
    expand, _ = catalogue.wide_latents(Tuning(), MODELS["r1"], 512, WIDE_LATENTS[0]).launches
    assert expand.compile().asm["cubin"]


def summing_layouts(launch):
    """How the terms of each float sum lie among threads, which decides their order."""
    code = launch.compile().asm
    # Tensor cores, approximations, and ops that ptxas may fuse all round as the card likes.
    assert not re.search(r"mma|\.approx|div\.full|(add|mul)\.f32", code["ptx"])
    layouts = dict(re.findall(r"^(#\w+) = (.*)", code["ttgir"], re.MULTILINE))
    sums = re.findall(r"arith\.addf.*\n.*tt\.reduce\.return.*\n.*?tensor<(.*)>\) ->", code["ttgir"])
    return [re.sub(r"#\w+", lambda name: layouts.get(name[0], name[0]), each) for each in sums]


def routing_sums(catalogue):
    """From a hidden state to a router's logits."""
    tuning, found = Tuning(portable_routers=True), []
    cases = (MODELS, (1, 4, 512)) if "--full" in sys.argv else (["qwen3-30b"], (1, 512))
    for model, tokens in itertools.product(*cases):
        norm, router = catalogue.router(tuning, MODELS[model], tokens, "F32").launches
        found += summing_layouts(norm) + summing_layouts(router)
    assert found
    return tuple(found)


def check_fits(launch):
    kernel = launch.compile()
    assert kernel.asm["cubin"]
    tables = re.findall(r"\.b8 table\[(\d+)\]", kernel.asm["ptx"])
    assert kernel.metadata.shared + sum(map(int, tables)) <= SHARED_BYTES
    return kernel


def main():
    catalogue, formats = Catalogue("meta"), itertools.cycle(FORMATS)
    routings = set()
    for capability in [each for each in CAPABILITIES if f"sm_{each}" in sys.argv] or CAPABILITIES:
        aim_at(capability)
        routings.add(routing_sums(catalogue))
        for op, model, tokens, detail in (
            full_form() if "--full" in sys.argv else short_form(formats)
        ):
            for launch in getattr(catalogue, op)(Tuning(), MODELS[model], tokens, detail).launches:
                kernel = check_fits(launch)
                print(f"sm_{capability} {kernel.name} {detail} {model} {tokens}", flush=True)
                changes = kernel.asm["ttgir"].count("convert_layout")
                # Quantised KV takes one for each word that it stores.
                exempt = kernel.name == "delta_chunks_kernel" or op == "quantised_attention"
                assert changes <= MOST_LAYOUT_CHANGES or exempt
        for launch in cache_launches():
            print(f"sm_{capability} {check_fits(launch).name}", flush=True)
    check_that_a_stack_keeps_its_formats_apart(catalogue)
    check_that_wide_latents_compile_for_an_h100(catalogue)
    assert len(routings) == 1, "routing differs between cards"


if __name__ == "__main__":
    main()
