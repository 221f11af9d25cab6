"""Stand-in for the collectives. One replica runs, so they only tell the compiler what is identical."""

from .raw_ops import raw_ops


def cross_replica_sum(x):
    return raw_ops.IpuCrossReplicaSum(input=x)
