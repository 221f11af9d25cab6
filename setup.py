"""Metadata is in setup.cfg. The wheel carries the built shim that TF_IPU_OPS_WHEEL_SHIM names, if any."""

import os
import shutil
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SHIM = os.environ.get("TF_IPU_OPS_WHEEL_SHIM")


class BuildWithShim(build_py):
    def run(self):
        super().run()
        prebuilt = Path(self.build_lib, "tf_ipu_ops", "custom_ops", "cpu", "prebuilt")
        prebuilt.mkdir(exist_ok=True)
        shutil.copyfile(SHIM, prebuilt / Path(SHIM).name)


if SHIM:
    setup(cmdclass={"build_py": BuildWithShim}, options={"bdist_wheel": {"plat_name": sysconfig.get_platform()}})
else:
    setup()
