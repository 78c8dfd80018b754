"""Python imports this as it starts, so each process of a simulated run gets the simulator."""

import importlib.machinery
import os
import pkgutil
import sys
from types import ModuleType

# Once the module on the left is imported, the functions on the right are called with it.
INSTALLERS = {
    "torch": ["operators:install", "attention:install", "compiler:install"],
    "torch._higher_order_ops.flex_attention": ["compiler:mute_unfused_flex"],
    "triton": ["interpreter:install"],
    "fla.ops.utils.softplus": ["interpreter:avoid_ptx"],
    "flash_attn.cute.interface": ["flash_4:install"],
}


class AfterImport:
    def find_spec(self, name, path, target=None):
        spec = name in INSTALLERS and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            for installer in INSTALLERS[name]:
                pkgutil.resolve_name(f"tests.sim.{installer}")(module)

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, AfterImport())
sys.modules["selective_scan_cuda"] = ModuleType("selective_scan_cuda")  # Mamba 1's, never built
if "SIM_FLASH_4" not in os.environ:  # or "auto" would compile it for every test
    sys.modules["flash_attn"] = None
