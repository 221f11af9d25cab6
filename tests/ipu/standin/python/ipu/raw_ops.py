"""The ops of src/user_op.cpp."""

import tensorflow as tf

from tests.ipu.standin import sdk

raw_ops = tf.load_op_library(str(sdk.user_op_path()))
