"""How a kernel's machine code is put together from its own function and those that it calls."""

from typing import Any

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _SelfContained(JITCodeLibrary):
    """Code that calls only its own copies of its helpers.

    Numba optimises a helper once alone and again inside each caller, and the copies may order their sums
    differently. They share a name, so a call would go to whichever was loaded first, and the process that
    compiled a kernel would round differently from one that read it from the cache.
    """

    def _optimize_final_module(self) -> None:
        super()._optimize_final_module()
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal


class KernelCompiler(Compiler):
    """Numba's compiler, writing self-contained code."""

    def compile_extra(self, func: Any) -> Any:
        """Compile a Python function."""
        self.state.library = _SelfContained(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)
