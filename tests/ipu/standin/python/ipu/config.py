"""Stand-in for the system's configuration."""

_configured = []


class IPUConfig:
    __slots__ = ("auto_select_ipus",)

    def __init__(self):
        self.auto_select_ipus = []

    def configure_ipu_system(self):
        _configured.append(self)


def get_ipu_config():
    if not _configured:
        raise RuntimeError("No IPU devices configured.")
    return list(_configured)
