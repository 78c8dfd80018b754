"""Make the CPU pass for an accelerator whose kernels are strict stand-ins."""

import contextlib
import sys
from unittest import mock

import torch

from seqweave.backends import hardware, merges, registry
from seqweave.backends.kernels import flex
from tests.backends.stand_ins import aten, npu, packages
from tests.backends.stand_ins.core import calls

MODULES = {
    packages.flash_attn_2: "flash_attn.flash_attn_interface",
    packages.flash_attn_2_6: "flash_attn.flash_attn_interface",
    packages.flash_attn_3: "flash_attn_interface",
    packages.flash_attn_3_of_2025: "flash_attn_interface",
    packages.flash_attn_3_config: "flash_attn_config",
    packages.flash_attn_3_config_for_sm90: "flash_attn_config",
    packages.flash_attn_4: "flash_attn.cute.interface",
    packages.kernels: "kernels",
    packages.sageattention: "sageattention",
    packages.sageattention_1: "sageattention",
    npu.torch_npu: "torch_npu",
    npu.torch_npu_2_9: "torch_npu",
}


@contextlib.contextmanager
def fresh_registry():
    """As in a new process: nothing is loaded, registered, checked or warned of."""

    def forget():
        for cached in (registry.choose, registry.require, registry._warn_once, merges.fused_merge):
            cached.cache_clear()

    forget()
    try:
        with mock.patch.multiple(registry, backends=registry._built_in(), _failures={}):
            yield
    finally:
        forget()


@contextlib.contextmanager
def _installed(modules):
    """`mock.patch.dict` would also unload whatever is first imported meanwhile."""
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


class Stream:
    """It logs what it is given, and what it waits for."""

    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")


def _streams():
    stack = [Stream("default", [])]

    @contextlib.contextmanager
    def stream(chosen):
        stack.append(chosen)
        yield
        stack.pop()

    return mock.patch.multiple(
        torch.cuda,
        stream=stream,
        current_stream=lambda device=None: stack[-1],
        default_stream=lambda device=None: stack[0],
    )


@contextlib.contextmanager
def machine(platform, *installed, capability=80, cudnn=91501, real_flex=False):
    """Yields the count of calls to each stand-in. Any other kernel package fails to import."""
    modules = dict.fromkeys(MODULES.values()) | {MODULES[make]: make() for make in installed}
    described = hardware.Hardware(platform, capability if platform == "cuda" else 0)
    gates = [f"can_use_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")]
    patches = [
        fresh_registry(),
        _installed(modules),
        mock.patch.object(hardware, "of", lambda device: described),
        _streams(),
        mock.patch.object(hardware, "cudnn_version", lambda: cudnn),
        mock.patch.object(hardware, "local_devices", lambda: [torch.device("cpu")]),
        mock.patch.multiple(torch.backends.cuda, **dict.fromkeys(gates, lambda params: True)),
    ]
    if platform != "npu":  # Triton's interpreter is too slow for every call
        patches.append(mock.patch.object(merges, "_load", lambda platform: None))
    if not real_flex:
        patches.append(mock.patch.object(flex, "_compiled", lambda function: function))
        patches.append(mock.patch.object(flex.flex, "flex_attention", aten.flex_attention))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        aten.install(stack.enter_context(torch.library._scoped_library("aten", "IMPL")), platform)
        calls.clear()
        yield calls
