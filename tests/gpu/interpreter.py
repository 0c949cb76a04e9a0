"""Repairs to Triton's interpreter."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter


def repair():
    # Overflow checks are computed for each integer op, and then ignored.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_for_new_numpy(tensor, scope):
        # Triton 3.6 calls int() on an array of one element, which numpy refuses since 2.4.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_for_new_numpy

    call = interpreter.InterpretedFunction.__call__

    def call_quickly(self, *arguments, **keywords):
        # The launch has patched `tl` already; doing so again at each call takes most of the time.
        if self.fn.__module__.startswith("engine."):
            return self.rewrite()(*arguments, **keywords)
        return call(self, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_quickly
    remember_types()
    allow_threads()


def remember_types():
    """Working out the same types and shapes at each op takes half of the interpreter's time."""
    np_dtype, np_dtypes = interpreter._get_np_dtype, {}

    def known_np_dtype(type):
        if type.name not in np_dtypes:
            np_dtypes[type.name] = np_dtype(type)
        return np_dtypes[type.name]

    interpreter._get_np_dtype = known_np_dtype

    init_block, blocks = tl.block_type.__init__, {}

    def init_known_block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    tl.block_type.__init__ = init_known_block

    init_tensor, tensors = tl.tensor.__init__, {}

    def init_known_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, handle, type)
            tensors[type.name] = {**vars(self), "handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    tl.tensor.__init__ = init_known_tensor


def allow_threads():
    """Let several doubles run kernels at once, as the ranks of a team must."""
    local = threading.local()
    for name in "grid_idx", "grid_dim":
        own = property(
            lambda _, name=name: getattr(local, name),
            lambda _, value, name=name: setattr(local, name, value),
        )
        setattr(interpreter.InterpreterBuilder, name, own)

    # A launch's end would undo the patches to `tl` under the other threads, so they stay.
    patch, patched, lock = interpreter._patch_lang, set(), threading.Lock()

    def patch_once(function):
        with lock:
            if function.__module__ not in patched:
                patch(function)
                patched.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once

    # Python 3.11 cannot parse in two threads at once.
    rewrite = interpreter.FunctionRewriter.rewrite_ast

    def rewrite_alone(self):
        with lock:
            return rewrite(self)

    interpreter.FunctionRewriter.rewrite_ast = rewrite_alone
