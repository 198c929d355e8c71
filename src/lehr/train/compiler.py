"""Compiling and activation checkpointing. Neither renames a parameter."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from lehr.console import warn
from lehr.errors import LehrError, is_out_of_memory
from lehr.model.kernels.torch_private import compiler_settings, graphs_built
from lehr.model.language_model import LanguageModel

# Compiling fuses the work between the products, so on a CPU it saves 20 to 45 ns of one thread's time for each value
# of each block's residual stream. It takes up to a minute, whatever the number of threads.
_VALUES_A_THREAD = 3e9
_FLOPS_A_GPU = 5e15  # An estimate: a minute of compiling, for a quarter of the time on a T4.

# All blocks share one function, which gets a graph for each kind of block and each shape of pass. By default torch
# allows it 8, and then silently runs the rest in eager mode.
_GRAPHS_A_FUNCTION = 128


def compile_repays(model: LanguageModel, tokens: float, device: torch.device) -> bool:
    """Resolve `compile: auto`. `tokens` are a rank's in the whole run, so a like resume decides as the start did."""
    profile = model.profile
    if device.type == "cpu":
        return tokens * profile.layers * profile.width >= _VALUES_A_THREAD * torch.get_num_threads()
    # torch's compiler for Apple's GPU is a prototype.
    return device.type == "cuda" and tokens * profile.flops_per_token(model.training_length) >= _FLOPS_A_GPU


class BlockCompiler:
    """Decides how a model's blocks run: compiled or eager, and with or without activation checkpointing.

    It replaces each block's `forward`, so FSDP's hooks stay outside of what is compiled.
    """

    def __init__(self, model: LanguageModel, checkpointing: bool) -> None:
        self.compiled = False
        """Whether training passes go through the compiler. It turns False if that ever fails."""
        self.paused = False
        self.dynamic = False
        self.graphs_before = 0
        self.changes = ExitStack()
        for layer in model.layers():
            self._replace_forward(layer, checkpointing)

    def compile(self, dynamic: bool) -> None:
        """Compile from the next pass on. `dynamic` makes graphs that take passes of any shape."""
        try:
            limits = compiler_settings(recompile_limit=_GRAPHS_A_FUNCTION, fail_on_recompile_limit_hit=True)
            self.changes.enter_context(limits)
        except (LehrError, AttributeError) as error:  # This torch has moved the compiler's settings, or renamed one.
            self.give_up(error)
            return
        self.compiled, self.dynamic = True, dynamic
        self.forget_graphs()
        self.graphs_before = graphs_built()

    def confirm(self) -> None:
        """After a pass: check that it was compiled. torch says nothing when its compiler is switched off."""
        if self.compiled and graphs_built() == self.graphs_before:
            self.give_up("it built no graph, as happens under TORCH_COMPILE_DISABLE=1")

    def give_up(self, cause: Exception | str) -> None:
        """Go back to eager mode."""
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        warn(f"torch.compile failed, so this run goes on without it: {reason}")
        self.compiled = False

    def forget_graphs(self) -> None:
        """Drop the graphs so far, whose shapes will not come again."""
        if self.compiled:
            torch.compiler.reset()

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """The context of passes whose odd shapes are not worth compiling."""
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    def restore(self) -> None:
        """Leave the model as it was."""
        self.changes.close()

    def _replace_forward(self, block: nn.Module, checkpointing: bool) -> None:
        eager = block.forward
        compiled: Callable[..., Any] | None = None
        # Checkpointing goes around the compiled function. Inside it, one graph break would make the whole block eager.
        call: Callable[..., Any] = _checkpointed if checkpointing else operator.call

        def replacement(*arguments: Any, **options: Any) -> Any:
            nonlocal compiled
            if self.compiled and not self.paused:
                try:
                    compiled = compiled or torch.compile(eager, dynamic=self.dynamic)
                    return call(compiled, *arguments, **options)
                except Exception as error:  # The compiler raises many kinds. One that is not its fault comes again.
                    if not blames_compiler(error):
                        raise
                    self.give_up(error)
            return call(eager, *arguments, **options)

        block.forward = replacement
        self.changes.callback(setattr, block, "forward", eager)


def blames_compiler(error: Exception) -> bool:
    """Whether eager mode might do without an error.

    Running out of memory calls for a smaller pass instead. After a kernel has failed, CUDA refuses all further work.
    """
    return not (isinstance(error, LehrError | torch.AcceleratorError) or is_out_of_memory(error))


def _checkpointed(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Keep only the inputs for the backward pass, which calls the function again."""
    from torch.utils.checkpoint import checkpoint

    if not torch.is_grad_enabled():  # It would still save the generators' state, which a CUDA graph cannot record.
        return function(*arguments, **options)
    return checkpoint(function, *arguments, use_reentrant=False, **options)
