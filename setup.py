"""Metadata is in setup.cfg. This adds what depends on the machine: TensorFlow if there is none, and a built shim."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.dist_info import dist_info

SHIM = os.environ.get("TF_IPU_OPS_WHEEL_SHIM")
LOOK_FOR_TENSORFLOW = """
import importlib.util
print(getattr(importlib.util.find_spec("tensorflow"), "origin", None))
"""


def lacks_tensorflow():
    """Whether the environment that is being installed into is known to have no TensorFlow.

    tensorflow, tensorflow-cpu and the others write the same files, and none satisfies a requirement for another. Only
    pip builds with the environment's own Python, from which it hides the installed packages by two variables.
    """
    if "PIP_BUILD_TRACKER" not in os.environ or "pip-build-env" in sys.prefix:
        return False
    environment = dict(os.environ)
    if "pip-build-env" in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    return subprocess.check_output([sys.executable, "-c", LOOK_FOR_TENSORFLOW], env=environment).split() == [b"None"]


class MetadataForThisEnvironment(dist_info):
    """What pip asks for first, and chooses the dependencies by."""

    def run(self):
        if lacks_tensorflow():
            requirements = [*self.distribution.install_requires, "tensorflow>=2.6"]
            self.distribution.install_requires = self.distribution.metadata.install_requires = requirements
        super().run()


class WheelForAnyEnvironment(bdist_wheel):
    """Writes its own metadata, without TensorFlow: pip caches wheels, and installs them in other environments."""

    def run(self):
        self.dist_info_dir = None
        super().run()


class BuildWithShim(build_py):
    def run(self):
        super().run()
        prebuilt = Path(self.build_lib, "tf_ipu_ops", "custom_ops", "cpu", "prebuilt")
        prebuilt.mkdir(exist_ok=True)
        shutil.copyfile(SHIM, prebuilt / Path(SHIM).name)


COMMANDS = {"dist_info": MetadataForThisEnvironment, "bdist_wheel": WheelForAnyEnvironment}
if SHIM:
    platform = {"bdist_wheel": {"plat_name": sysconfig.get_platform()}}
    setup(cmdclass={**COMMANDS, "build_py": BuildWithShim}, options=platform)
else:
    setup(cmdclass=COMMANDS)
