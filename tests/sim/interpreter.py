"""Let Triton's interpreter run the kernels of flash-linear-attention and Mamba 2, by value."""

import ast
from dataclasses import replace

from triton import knobs
from triton.runtime import autotuner, interpreter


def install(_):
    if not knobs.runtime.interpret:
        return
    # A device's pointers are the host's, so nothing has to be copied there and back.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    interpreter.ASTTransformer.visit_For = _with_a_tensor_as_counter

    builder = interpreter.interpreter_builder
    precisions = *builder.options.allowed_dot_input_precisions, "bf16x3"
    builder.options = replace(builder.options, allowed_dot_input_precisions=precisions)

    create = autotuner.Autotuner.__init__

    def with_one_config(self, *args, **kwargs):
        create(self, *args, **kwargs)
        self.configs = self.configs[:1]  # there is no speed to tune for

    autotuner.Autotuner.__init__ = with_one_config


def _with_a_tensor_as_counter(transformer, loop):
    """As in a compiled kernel. The interpreter turns whatever is assigned into a tensor."""
    if ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
        name = loop.target.id
        assignment = ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load()))
        loop.body.insert(0, ast.copy_location(assignment, loop))
    return transformer.generic_visit(loop)


def avoid_ptx(module):
    """The interpreter cannot run fla's inline assembly, for which fla has portable twins."""
    module.softplus_nv, module.softplus2_nv = module.softplus_triton, module.softplus2_triton
