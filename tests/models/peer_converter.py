"""Runs llama.cpp's converter on tiny models: peer_converter.py SOURCE_TREE FOLDER...

Each becomes FOLDER.gguf. It has no vocabulary, as the converter knows only published tokenizers.
"""

import runpy
import sys

if __name__ == "__main__":
    tree, *folders = sys.argv[1:]
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    from conversion.deepseek import DeepseekV2Model

    DeepseekV2Model.set_vocab = DeepseekV2Model._set_vocab_none
    for folder in folders:
        sys.argv[1:] = [folder, "--outtype=f32", f"--outfile={folder}.gguf"]
        runpy.run_path(f"{tree}/convert_hf_to_gguf.py", run_name="__main__")
