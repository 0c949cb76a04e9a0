"""Runs llama.cpp's converter on tiny Qwen3-VLs: peer_converter.py SOURCE_TREE OUT FOLDER...

The models have no vocabulary, as the converter knows only published tokenizers.
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    tree, out, *folders = sys.argv[1:]
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    from conversion.qwen import Qwen3_5MoeTextModel
    from conversion.qwen3vl import Qwen3VLMoeTextModel, Qwen3VLTextModel

    for family in (Qwen3VLTextModel, Qwen3VLMoeTextModel, Qwen3_5MoeTextModel):
        family.set_vocab = family._set_vocab_none
    for folder in folders:
        (place := Path(out, Path(folder).name)).mkdir()
        for name, kind in (("model", "f32"), ("mmproj-f32", "f32"), ("mmproj-q8_0", "q8_0")):
            sys.argv[1:] = [folder, f"--outtype={kind}", f"--outfile={place / name}.gguf"]
            sys.argv += ["--mmproj"] * (name != "model")
            runpy.run_path(f"{tree}/convert_hf_to_gguf.py", run_name="__main__")
