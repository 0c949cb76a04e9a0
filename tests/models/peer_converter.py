"""Runs llama.cpp's converter on tiny models: peer_converter.py SOURCE_TREE FOLDER...

Each becomes FOLDER.gguf. It has no vocabulary, as the converter knows only published tokenizers.
"""

import json
import runpy
import sys

if __name__ == "__main__":
    tree, *folders = sys.argv[1:]
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    from conversion.base import TextModel
    from gguf import TensorNameMap

    initialise = TextModel.__init__

    def without_vocabulary(model, *arguments, **options):
        initialise(model, *arguments, **options)
        model.set_vocab = model._set_vocab_none
        if "Gemma" in type(model).__name__:  # it cuts the embedding to this file's tokens
            count = {"model": {"vocab": [0] * model.hparams["vocab_size"]}, "added_tokens": []}
            (model.dir_model / "tokenizer.json").write_text(json.dumps(count))

    TextModel.__init__ = without_vocabulary
    names = TensorNameMap.block_mappings_cfg
    for folder in folders:
        TensorNameMap.block_mappings_cfg = dict(names)  # which some architectures overwrite
        sys.argv[1:] = [folder, "--outtype=f32", f"--outfile={folder}.gguf"]
        runpy.run_path(f"{tree}/convert_hf_to_gguf.py", run_name="__main__")
