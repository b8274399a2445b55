"""One way to run an operator: its configs, their cost, and how a config becomes a callable."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from tuner.spec import loaded
from tuner.spec.code import Code, code_in, code_of_class
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Bucket, Problem
from tuner.spec.support import CUTE_CAPABILITIES, Support, capability

Launch = Callable[..., Any]


@dataclass(frozen=True)
class CuteKernel:
    """CuTe DSL code that compiles ahead, with no GPU. Equal values share one binary.

    `builder` is `module:function`. Called with `params`, it returns a `cute.jit` function and the fake
    arguments to compile it for. Params take the same kinds of value as knobs.
    """

    builder: str
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, builder: str, **params: Any) -> CuteKernel:
        return cls(builder, tuple(sorted(params.items())))


@dataclass(frozen=True)
class SharedWarmup:
    """A warm-up that serves several problems. Of those with equal keys, only one runs."""

    key: str
    run: Callable[[], None]

    def __call__(self) -> None:
        self.run()


class Implementation(ABC):
    """Subclass this, in a module that imports torch and compilers only inside its methods."""

    name: str
    """Where an operator has several implementations, this is the value of the knob `impl`."""
    sources: tuple[str, ...] = ()
    """Modules or packages that belong to its identity, beyond its own and those that they import."""
    compilers: tuple[str, ...] = ()
    """The distributions whose version is its toolchain. With `kernel`, CuTe DSL is one of them anyway."""
    space_tested: bool = False
    """Whether tests vouch for the whole space, so that a winner is safe on edited code and at other sizes."""
    support: tuple[Support, ...] = (Support(),)
    """The architectures, types and sizes that it serves. `tuner ops` prints them."""
    is_fallback: bool = False
    """Where another implementation serves, only its best config competes, and that needs a clear lead."""
    _given_code: frozenset[str] = frozenset()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Code that the constructor is given, such as a kernel, belongs to the identity."""
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        self = super().__new__(cls)
        if given := frozenset(code_in((args, kwargs))):
            vars(self)["_given_code"] = given
        return self

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        loaded.note_declaration(cls)

    def source_hash(self) -> str:
        """The identity of its code. Results and binaries belong to it."""
        return code_of(self).digest

    @property
    def has_cute_kernels(self) -> bool:
        return type(self).kernel is not Implementation.kernel

    def serves(self, problem: Problem, device: Device) -> bool:
        """`problem` is the upper edge of a bucket."""
        if self.has_cute_kernels and capability(device.arch) not in (0, *CUTE_CAPABILITIES):
            return False
        return any(support.serves(problem, device) for support in self.support)

    @abstractmethod
    def configs(self, bucket: Bucket, device: Device) -> Iterable[Config]:
        """The configs that are legal for the whole bucket."""

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        """An estimate of the time, above zero. Only the order matters; ties keep the order of `configs`."""
        return 1.0

    def is_interchangeable(self, problem: Problem) -> bool:
        """Whether the configs of all buckets with these exact fields give the same bits at every size."""
        return False

    def kernel(self, config: Config, problem: Problem, device: Device) -> CuteKernel | None:
        """What to compile for this config."""
        return None

    def warmup(self, config: Config, problem: Problem, device: Device) -> Callable[[], None] | None:
        """In place of `kernel`, for a compiler with a disk cache of its own: a function that fills it.

        It is pickled, and runs in the compile pool with no GPU. If it raises, the config has failed.
        """
        return None

    @abstractmethod
    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        """A function of a case's arguments that serves the problem's whole bucket.

        `compiled` is the loaded `kernel`, or None where there is none.
        """


def code_of(implementation: Implementation) -> Code:
    return code_of_class(type(implementation), implementation.sources, implementation._given_code)
