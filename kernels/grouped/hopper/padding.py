"""Serves tensors that TMA cannot address by copying them, with N and K padded to whole 16-byte vectors."""

from torch import Tensor

from tuner.kernels.formats import FORMATS
from tuner.kernels.grouped import signature, strides
from tuner.kernels.grouped.hopper.traits import Traits
from tuner.spec.implementation import Launch
from tuner.spec.problem import Problem


def through_copies(launch: Launch, t: Traits, problem: Problem) -> Launch:
    (declared, real), unit = signature.facts_of(t.kind, problem), FORMATS[problem["dtype"]].alignment
    wide = {label: real[label] + -real[label] % unit for label in "KN"}
    wide["2N"] = t.epilogue.preacts * wide["N"]
    shapes, results = {one.name: one.shape for one in declared.arrays}, signature.results(t.kind, problem)

    def real_part(name: str, tensor: Tensor) -> Tensor:
        """A view with the same shape whether the tensor is padded or not."""
        for index, label in reversed(list(enumerate(shapes[name]))):
            if label == "2N" and t.layout == "halves":
                tensor = tensor.unflatten(index, (t.epilogue.preacts, -1)).narrow(index + 1, 0, real["N"])
            elif label in wide:
                tensor = tensor.narrow(index, 0, real[label])
        return tensor

    def fitting(name: str, tensor: Tensor) -> Tensor:
        shape = [wide.get(label, size) for label, size in zip(shapes[name], tensor.shape, strict=True)]
        contiguous = strides.contiguous_dimension(declared.by_name[name], t.w_major)
        if tuple(shape) == tensor.shape and (
            name not in strides.MATRICES or strides.is_aligned(tensor, contiguous)
        ):
            return tensor
        shape[contiguous], shape[-1] = shape[-1], shape[contiguous]
        copy = tensor.new_zeros(shape).transpose(contiguous, -1)
        if name not in results:
            real_part(name, copy).copy_(real_part(name, tensor))
        return copy

    def copying(given: signature.Arguments) -> None:
        args = given._asdict()
        used = args | {name: fitting(name, args[name]) for name in shapes if args[name] is not None}
        if args["offsets"] is not None:
            used["offsets"] = args["offsets"].contiguous()
        launch(signature.Arguments(**used))
        for name in results:
            if used[name] is not args[name]:
                real_part(name, args[name]).copy_(real_part(name, used[name]))

    return copying
