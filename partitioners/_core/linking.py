"""How a kernel's machine code is put together from its own function and those that it calls."""

from typing import Any

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import NativeLowering

from partitioners._core.shortcuts import DirectLowering


class _SelfContained(JITCodeLibrary):
    """Code that calls only its own copies of its helpers.

    The copies in different callers may order their sums differently. They share a name, so a call would go to
    whichever was loaded first, and the process that compiled a kernel would round differently from one that
    read it from the cache. Besides, a private copy that has been inlined needs no code of its own.
    """

    def _optimize_functions(self, module: Any) -> None:
        # Numba would set up the passes for each declaration too, and run them on the entry from Python.
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration and not function.name.startswith("_ZN7cpython"):
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class _Helper(_SelfContained):
    """Code that only its callers turn into instructions. Left to them to optimise, some loops run slower."""

    def _optimize_final_module(self) -> None:
        super()._optimize_final_module()
        self._finalized = True
        self._get_module_for_linking()  # keeps a copy for the callers
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = Linkage.available_externally
        passes, builder = self._codegen._module_pass_manager(opt=0)
        passes.add_global_dead_code_eliminate_pass()
        passes.run(self._final_module, builder)


class KernelCompiler(Compiler):
    """Numba's compiler, writing self-contained code."""

    def compile_extra(self, func: Any) -> Any:
        """Compile a Python function."""
        library = _Helper if self.state.flags.no_cpython_wrapper else _SelfContained
        self.state.library = library(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)

    def define_pipelines(self) -> list[Any]:
        """Return Numba's own passes, with one replaced."""
        (manager,) = super().define_pipelines()
        manager.passes = [
            (DirectLowering if step is NativeLowering else step, *rest) for step, *rest in manager.passes
        ]
        return [manager]
