"""Stock TensorFlow as the client of a ps and a worker: use_cluster.py PS WORKER."""

import sys

import tensorflow as tf

ps, worker = sys.argv[1:]
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"ps": [ps], "worker": [worker]}))

with tf.device("/job:ps/task:0"):
    matrix = tf.Variable([[4.0, 0.0], [0.0, 9.0]])
    # The native engine has no kernel for this, and delegates it to libtensorflow.
    root = tf.linalg.cholesky(matrix)
with tf.device("/job:worker/task:0"):
    determinant = tf.linalg.det(tf.matmul(root, matrix))

assert "/job:ps/" in root.device
assert "/job:worker/" in determinant.device
print(f"determinant {determinant.numpy():.0f}")
