"""Every process of a rehearsal imports this, to fix Triton 3.6's interpreter.

The interpreter takes a loop's bounds with `int(array)`, which numpy refuses from 2.4 on.
"""

from triton.runtime import interpreter

_patch_tensor = interpreter._patch_lang_tensor


def _patch_with_index(tensor, scope) -> None:
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = _patch_with_index
