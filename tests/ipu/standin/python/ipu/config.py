"""Stand-in for the system's configuration."""

from types import SimpleNamespace

_configured = []


class IPUConfig:
    __slots__ = ("auto_select_ipus", "floating_point_behaviour", "ipu_model")

    def __init__(self):
        self.auto_select_ipus = []
        self.floating_point_behaviour = SimpleNamespace(nanoo=False)
        self.ipu_model = SimpleNamespace(compile_ipu_code=True, tiles_per_ipu=0)

    def configure_ipu_system(self):
        _configured.append(self)
