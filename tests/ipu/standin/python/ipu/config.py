"""Stand-in for the system's configuration, with one TensorFlow device."""

from types import SimpleNamespace

IPUS_OF_DEVICE_ID = (1, 1, 2)  # A card with two IPUs: each alone, and then both.

_configured = []


class IPUConfig:
    __slots__ = ("auto_select_ipus", "select_ipus")

    def __init__(self):
        self.auto_select_ipus = self.select_ipus = []

    def configure_ipu_system(self):
        device = SimpleNamespace(auto_count=self.auto_select_ipus or 0, cfg_index=self.select_ipus or 0)
        _configured[:] = [SimpleNamespace(device_config=[device], multi_replica_process_count=0)]


def get_ipu_config():
    if not _configured:
        raise RuntimeError("No IPU devices configured.")
    return list(_configured)
