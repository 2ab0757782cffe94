"""`tf.contrib.framework`: the names that went elsewhere unchanged."""

import tensorflow.compat.v1 as tf

from meshipu.compat.tf1 import lacking_in_contrib

__getattr__ = lacking_in_contrib("tf.contrib.framework")

argsort = tf.argsort
get_global_step = tf.train.get_global_step
get_or_create_global_step = tf.train.get_or_create_global_step
init_from_checkpoint = tf.train.init_from_checkpoint
is_tensor = tf.is_tensor
list_variables = tf.train.list_variables
load_checkpoint = tf.train.load_checkpoint
load_variable = tf.train.load_variable
nest = tf.nest
sort = tf.sort
