from . import config


def get_num_of_ipus_in_device(ipu_device):
    (device,) = config.get_ipu_config()[0].device_config
    return device.auto_count or config.IPUS_OF_DEVICE_ID[device.cfg_index]
