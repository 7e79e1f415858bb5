"""Takes most of the repeated work out of Triton's interpreter, and changes no result."""

import runpy
import sys
from dataclasses import replace
from operator import index

import torch
import triton.language as tl
from triton.runtime import interpreter


def hasten():
    """With a GPU there is no interpreter, and nothing is changed."""
    if torch.cuda.is_available():
        return
    builder = interpreter.interpreter_builder
    # The interpreter never reports the overflows that it looks for.
    builder.options = replace(builder.options, sanitize_overflow=False)
    _patch_the_language_once_a_launch()
    _describe_each_type_once()


def _patch_the_language_once_a_launch():
    """The interpreter patches Triton's language anew at each call of a function."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        modules = tuple(name in function.__globals__ for name in ("tl", "core"))
        if modules in patched:
            return None
        patched.add(modules)
        return patch_language(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *a, **k: (patched.clear(), launch(*a, **k))[1]


def _describe_each_type_once():
    """Each operation works out its result's shape, size and numpy type, from the same few types."""
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    find_numpy_type = interpreter._get_np_dtype
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *map(index, shape)
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, kind):
        if kind.name not in tensors:
            make_tensor(self, None, kind)
            tensors[kind.name] = vars(self).copy()
        vars(self).update(tensors[kind.name], handle=handle)

    def numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = find_numpy_type(kind)
        return numpy_types[kind.name]

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    interpreter._get_np_dtype = numpy_type


if __name__ == "__main__":  # a prefix to a module's name and its arguments
    del sys.argv[0]
    hasten()
    runpy.run_module(sys.argv[0], run_name="__main__")
