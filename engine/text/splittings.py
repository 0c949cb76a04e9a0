"""How byte-level BPEs cut text into words, inside which they merge."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # applied in turn
    composes: bool = False  # to Unicode's NFC, first
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_start: bool = False  # where the file does not say


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"{_ENDING}|{_LEAD}\p{{L}}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_REST}"


def _cased_word(restriction: str = "", ending: str = "") -> str:
    """It ends where a capital follows a small letter."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_TEKKEN = rf"{_cased_word()}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_QWEN35 = (
    rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_O200K_WORD = _cased_word(ending=f"{_ENDING}?")
_O200K = rf"{_O200K_WORD}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_KIMI_WORD = _cased_word(r"&&[^\p{Han}]", f"{_ENDING}?")
KIMI = Splitting((rf"\p{{Han}}+|{_KIMI_WORD}|\p{{N}}{{1,3}}|{_REST}",), whole_words=True)

_DEEPSEEK_LETTER = (
    "[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943]"
)
_DEEPSEEK_SIGN = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_DEEPSEEK_LETTER}+",
    rf"\s?{_DEEPSEEK_SIGN}+",
    r"\s+$",
    _DEEPSEEK_ASIAN,
    r"\p{N}",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

# By GGUF's tokenizer.ggml.pre.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting((_GPT2,)),
        "refact smollm starcoder": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": Splitting((_LLAMA3,), whole_words=True, adds_start=True),
        "dbrx smaug-bpe": Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": Splitting((rf"{_WORD}|\p{{N}}|{_REST}",), composes=True),
        "tekken pixtral": Splitting((_TEKKEN,), whole_words=True, adds_start=True),
        "deepseek-llm": Splitting(_DEEPSEEK_LLM, adds_start=True),
        "deepseek-coder": Splitting(_DEEPSEEK_CODER, adds_start=True),
        "deepseek-v3": Splitting(_DEEPSEEK_V3, adds_start=True),
        "joyai-llm": Splitting(_DEEPSEEK_V3),  # DeepSeek V4's
        "kimi-k2": KIMI,
        "qwen35": Splitting((_QWEN35,), composes=True),
        "glm4": Splitting((_LLAMA3,), whole_words=True),
        "minimax-m2": Splitting((_O200K,)),
        "gpt-4o": Splitting((_O200K,), whole_words=True),
    }.items()
    for name in names.split()
}
