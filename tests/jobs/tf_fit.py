import os

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
with strategy.scope():
    weight = tf.Variable(0.0)
    optimizer = tf.keras.optimizers.SGD(0.2)


@tf.function
def step(wanted):
    with tf.GradientTape() as tape:
        loss = (weight - wanted) ** 2 / strategy.num_replicas_in_sync
    optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])


# Each worker pulls the weight towards a value of its own, so only averaged gradients end between them.
for _ in range(40):
    strategy.run(step, args=(2.0 + 2 * rank,))
print(f"worker {rank} of {strategy.num_replicas_in_sync} has {weight.numpy():.2f} on {os.uname().nodename}")
