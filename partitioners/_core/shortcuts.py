"""Shortcuts through Numba's compiler, which reach the same code in less time."""

from typing import Any

from numba.core import types
from numba.core.compiler import Flags
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

# Numba compares sets of options at every look-up of an operator, and would read them one property at a time.
_DEFAULT_FLAGS = Flags().values()
Flags.values = lambda flags: _DEFAULT_FLAGS | flags._values

_resolve = types.Function.get_call_type
_resolved: dict[Any, Any] = {}


def _remembered(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    """Return the signature of a call. Numba would try each of an operator's many rules at each use."""
    if keywords or getattr(function.typing_key, "__module__", "") != "_operator":
        return _resolve(function, context, arguments, keywords)
    key = function, context, *arguments
    signature = _resolved.get(key) or _resolve(function, context, arguments, keywords)
    # An overload, unlike a built-in rule, depends on the options of its caller.
    if function.get_impl_key(signature) is function.typing_key:
        _resolved[key] = signature
    return signature


types.Function.get_call_type = _remembered


class _Indexer(Lower):
    """Indexes a vector of numbers directly. Numba would unpack the whole array for each access."""

    def _address(self, array: Any, index: Any) -> Any:
        kind, integer, builder = self.typeof(array.name), self.typeof(index.name), self.builder
        flat = isinstance(kind, types.Array) and (kind.ndim, kind.layout, kind.aligned) == (1, "C", True)
        plain = flat and isinstance(kind.dtype, types.Number) and isinstance(integer, types.Integer)
        if not plain or self.context.enable_boundscheck:
            return None
        field, value = self.context.data_model_manager[kind].get, self.loadvar(array.name)
        at = self.context.cast(builder, self.loadvar(index.name), integer, types.intp)
        if integer.signed:
            size = builder.extract_value(field(builder, value, "shape"), 0)
            at = builder.select(builder.icmp_signed("<", at, at.type(0)), builder.add(at, size), at)
        return builder.gep(field(builder, value, "data"), [at])

    def lower_getitem(self, result: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if (address := self._address(array, index)) is None:
            return super().lower_getitem(result, expression, array, index, signature)
        return self.context.cast(self.builder, self.builder.load(address), signature.return_type, result)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if (address := self._address(array, index)) is None:
            return super().lower_setitem(array, index, value, signature)
        kinds = self.typeof(value.name), self.typeof(array.name).dtype
        return self.builder.store(self.context.cast(self.builder, self.loadvar(value.name), *kinds), address)


@register_pass(mutates_CFG=True, analysis_only=False)
class DirectLowering(NativeLowering):
    _name = "direct_lowering"
    lowering_class = _Indexer
