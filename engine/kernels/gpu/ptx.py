"""All inline PTX, each piece beside the plain Triton that the interpreter runs in its place.

Addresses here are int64. Triton gives every `tl.load` the thread layout that suits it alone, and
then moves data between layouts through shared memory. A load written in PTX is an elementwise
op, so a decoder made of them keeps each group of weights in one thread's registers.
"""

# ruff: noqa: RET505  (Triton also compiles what follows a return)

import time

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_CONSTANT = tl.constexpr(".nc")


@triton.constexpr_function
def _load_text(count: int, cache: str) -> str:
    vector, registers = f".v{count}" * (count > 1), ", ".join(f"${i}" for i in range(count))
    return f"ld.global{cache}{vector}.b32 {{{registers}}}, [${count}];"


@triton.jit
def load_words(
    address: tl.tensor, COUNT: tl.constexpr, CACHE: tl.constexpr = _CONSTANT
) -> tl.tuple:
    """1, 2 or 4n int32 that this kernel never writes, aligned to their size or to 16 bytes.

    CACHE is ".nc" for constants, "" after `await_inputs` for what the kernel before wrote, and
    ".cg" before it for what older kernels wrote.
    """
    if INTERPRETED:
        words = []
        for i in tl.static_range(COUNT):
            words += [tl.load((address + 4 * i).to(tl.pointer_type(tl.int32)))]
    elif COUNT == 1:
        words = [
            tl.inline_asm_elementwise(_load_text(1, CACHE), "=r,l", [address], tl.int32, True, 1)
        ]
    elif COUNT == 2:
        words = tl.inline_asm_elementwise(
            _load_text(2, CACHE), "=r,=r,l", [address], (tl.int32, tl.int32), True, 1
        )
    else:
        words = []
        for i in tl.static_range(COUNT // 4):
            words += tl.inline_asm_elementwise(
                _load_text(4, CACHE),
                "=r,=r,=r,=r,l",
                [address + 16 * i],
                (tl.int32, tl.int32, tl.int32, tl.int32),
                True,
                1,
            )
    return words


@triton.jit
def prefetch(starts: tl.tensor, BYTES: tl.constexpr, STEP: tl.constexpr = 64) -> None:
    """Ask for the bytes from each start to be brought into L2. They lie along the last axis."""
    if not INTERPRETED:
        offsets = tl.arange(0, triton.next_power_of_2((BYTES + STEP - 1) // STEP)) * STEP
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r",
            [starts.to(tl.int64) + offsets, (offsets < BYTES).to(tl.int32)],
            tl.int32,
            False,
            1,
        )


@triton.jit
def await_inputs() -> tl.tensor:
    """In an `early` launch, wait for the kernel before this one, and let the next one start.

    Until then a kernel may only read what older kernels wrote. The result is 0: added to an
    address, it keeps the compiler from moving a `load_words` up.
    """
    if INTERPRETED:
        return tl.full((), 0, tl.int32)
    elif tl.target_info.cuda_capability_geq(9):
        return tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;",
            "=r,~{memory}",
            [],
            tl.int32,
            False,
            1,
        )
    else:
        return tl.full((), 0, tl.int32)


@triton.constexpr_function
def _share_text(size: int) -> str:
    return f"""{{
    .shared .align 16 .b8 table[{size}];
    .reg .b32 at, step, to, a, b, c, d;
    .reg .b64 from;
    .reg .pred done;
    mov.u32 $0, table;
    mov.u32 at, %tid.x;
    mov.u32 step, %ntid.x;
    COPY:
    setp.ge.u32 done, at, {size // 16};
    @done bra COPIED;
    mad.wide.u32 from, at, 16, $1;
    mad.lo.u32 to, at, 16, $0;
    ld.global.nc.v4.b32 {{a, b, c, d}}, [from];
    st.shared.v4.b32 [to], {{a, b, c, d}};
    add.u32 at, at, step;
    bra COPY;
    COPIED:
    bar.sync 0;
    }}"""


@triton.jit
def share_table(address: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Copy a table to shared memory, where scattered reads are faster. For `table_word`."""
    if INTERPRETED:
        return address
    else:
        return tl.inline_asm_elementwise(
            _share_text(BYTES), "=&r,l,~{memory}", [address], tl.int32, False, 1
        )


@triton.jit
def table_word(address: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.load(address.to(tl.pointer_type(tl.int32)))
    else:
        return tl.inline_asm_elementwise(
            "ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, True, 1
        )


@triton.jit
def load_short(address: tl.tensor) -> tl.tensor:
    """16 bits that this kernel never writes, in the low half of an int32."""
    if INTERPRETED:
        return tl.load(address.to(tl.pointer_type(tl.uint16))).to(tl.int32)
    else:
        return tl.inline_asm_elementwise(
            "ld.global.nc.u16 $0, [$1];", "=r,l", [address], tl.int32, True, 1
        )


@triton.jit
def load_byte(address: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.load(address.to(tl.pointer_type(tl.uint8))).to(tl.int32)
    else:
        return tl.inline_asm_elementwise(
            "ld.global.nc.u8 $0, [$1];", "=r,l", [address], tl.int32, True, 1
        )


@triton.jit
def funnel_shift(low: tl.tensor, high: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """The low word of high:low >> bits, for bits below 32."""
    if INTERPRETED:
        return (((high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)) >> bits).to(tl.int32)
    else:
        return tl.inline_asm_elementwise(
            "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, bits], tl.int32, True, 1
        )


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """The bytes of high:low that the four lowest nibbles name. 8 + i repeats byte i's top bit."""
    if INTERPRETED:
        both, word = (tl.cast(high, tl.int64) << 32) | (tl.cast(low, tl.int64) & 0xFFFFFFFF), 0
        for i in tl.static_range(4):
            byte = (both >> (indices >> 4 * i & 7) * 8 & 255).to(tl.int32)
            word |= tl.where((indices >> 4 * i & 8) == 0, byte, (byte >> 7) * 255) << 8 * i
        return word
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, indices], tl.int32, True, 1
        )


@triton.jit
def dp4a(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + the dot product of two words' signed bytes"""
    if INTERPRETED:
        for left in tl.static_range(0, 32, 8):
            total += (a << left >> 24) * (b << left >> 24)
        return total
    else:
        return tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1
        )


@triton.jit
def byte_sum(word: tl.tensor, BASE: tl.constexpr) -> tl.tensor:
    """BASE + a word's unsigned bytes"""
    if INTERPRETED:
        pairs = (word & 0xFF00FF) + (word >> 8 & 0xFF00FF)
        return (pairs & 0xFFFF) + (pairs >> 16) + BASE
    else:
        base = tl.full((), BASE, tl.int32)
        return tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, 0x01010101, $2;", "=r,r,r", [word, base], tl.int32, True, 1
        )


@triton.constexpr_function
def _flip_text(kept: int, flipped: int) -> str:
    return f"lop3.b32 $0, $1, {kept:#x}, {flipped:#x}, 0x6a;"


@triton.jit
def keep_and_flip(word: tl.tensor, KEPT: tl.constexpr, FLIPPED: tl.constexpr) -> tl.tensor:
    """word & KEPT ^ FLIPPED, in one instruction"""
    if INTERPRETED:
        return (word.to(tl.int64) & KEPT ^ FLIPPED).to(tl.int32)
    else:
        return tl.inline_asm_elementwise(
            _flip_text(KEPT, FLIPPED), "=r,r", [word], tl.int32, True, 1
        )


@triton.constexpr_function
def _halves_text(which: int) -> str:
    return f"""{{
    .reg .b16 a0, a1, b0, b1;
    mov.b32 {{a0, a1}}, $1;
    mov.b32 {{b0, b1}}, $2;
    mov.b32 $0, {{a{which}, b{which}}};
    }}"""


@triton.jit
def pick_halves(a: tl.tensor, b: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """A word of their low halves, or of their high ones. That of `a` is the lower."""
    if INTERPRETED:
        return a >> 16 * WHICH & 0xFFFF | b >> 16 * WHICH << 16
    else:
        return tl.inline_asm_elementwise(_halves_text(WHICH), "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def fma_halves(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, for words of two float16"""
    if INTERPRETED:
        shifts = tl.arange(0, 2) * 16
        words = [(tl.expand_dims(word, -1) >> shifts).to(tl.int16) for word in (a, b, c)]
        a, b, c = [word.to(tl.float16, bitcast=True).to(tl.float32) for word in words]
        low, high = tl.split((a * b + c).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32))
        return low | high << 16
    else:
        return tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
        )


@triton.jit
def signed_bytes(word: tl.tensor) -> tl.tuple:
    """A word's four bytes as float32."""
    values = []
    for i in tl.static_range(4):
        values += [(word << (24 - 8 * i) >> 24).to(tl.float32)]
    return values


@triton.constexpr_function
def _scale_text(signed: bool) -> str:
    # A byte becomes the last bits of 1024, which is faster than a conversion.
    flip, bias = ("0x80808080", "0x64806480") if signed else ("0", "0x64006400")
    return f"""{{
    .reg .b32 word, bias, scale, shift, low, high;
    xor.b32 word, $4, {flip};
    mov.b32 bias, {bias};
    mov.b32 scale, {{$5, $5}};
    mov.b32 shift, {{$6, $6}};
    prmt.b32 low, word, 0x64646464, 0x4140;
    prmt.b32 high, word, 0x64646464, 0x4342;
    sub.f16x2 low, low, bias;
    sub.f16x2 high, high, bias;
    fma.rn.f16x2 low, low, scale, shift;
    fma.rn.f16x2 high, high, scale, shift;
    mov.b32 {{$0, $1}}, low;
    mov.b32 {{$2, $3}}, high;
    }}"""


@triton.jit
def scaled_bytes(
    word: tl.tensor, scale: tl.tensor, shift: tl.tensor, SIGNED: tl.constexpr
) -> tl.tuple:
    """byte * scale + shift for a word's four bytes, all in float16."""
    if INTERPRETED:
        return [(level * scale + shift).to(tl.float16) for level in signed_bytes(word)]
    else:
        return tl.inline_asm_elementwise(
            _scale_text(SIGNED),
            "=h,=h,=h,=h,r,h,h",
            [word, scale, shift],
            (tl.float16, tl.float16, tl.float16, tl.float16),
            True,
            1,
        )


if INTERPRETED:  # the compiler rejects a function that so much as names the host's clock

    @triton.jit
    def nanoseconds() -> tl.tensor:
        return tl.full((), time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def nanoseconds() -> tl.tensor:
        return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)


@triton.jit
def release(counter: tl.tensor, value: tl.tensor) -> None:
    """Write an int64 for the host from one thread, after all that the program wrote."""
    tl.debug_barrier()
    if INTERPRETED:
        tl.store(counter, value)
    else:
        tl.inline_asm_elementwise(
            """{
            .reg .pred first;
            mov.u32 $0, %tid.x;
            setp.eq.u32 first, $0, 0;
            @first fence.acq_rel.sys;
            @first st.volatile.global.b64 [$1], $2;
            }""",
            "=&r,l,l,~{memory}",
            [counter.to(tl.int64), value],
            tl.int32,
            False,
            1,
        )
