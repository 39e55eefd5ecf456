"""Python imports this as it starts. It installs the stand-in's kernels once torch is imported."""

import os
import sys


class AfterTorch:
    """An import hook that finds nothing itself."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec:
            import_torch = spec.loader.exec_module

            def import_torch_and_kernels(module):
                import_torch(module)
                import standin_kernels

                standin_kernels.install()

            spec.loader.exec_module = import_torch_and_kernels
        return spec


sys.meta_path.insert(0, AfterTorch())
if os.environ.get("STANDIN_HIDE_TRITON"):
    sys.modules["triton"] = None  # as if it were not installed
