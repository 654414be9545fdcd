# KubeDL's TFJob. A chief and a worker find the mean of 1 to 200 by descent, each holding half.
apiVersion: training.kubedl.io/v1alpha1
kind: TFJob
metadata:
  name: mean
spec:
  successPolicy: AllWorkers
  tfReplicaSpecs:
    Chief: &replica
      replicas: 1
      template:
        spec:
          containers:
            - name: tensorflow
              image: tensorflow/tensorflow:2.22.0
              command:
                - python
                - -u
                - -c
                - | # python
                  import tensorflow as tf

                  strategy = tf.distribute.MultiWorkerMirroredStrategy()
                  task = strategy.cluster_resolver.task_type
                  own = tf.range(1.0, 101.0) + (0 if task == "chief" else 100)


                  def gradient(guess: tf.Tensor) -> tf.Tensor:
                      return tf.reduce_mean(guess - own)


                  guess = tf.constant(0.0)
                  for _ in range(30):
                      gradients = strategy.run(gradient, args=(guess,))
                      guess -= 0.5 * strategy.reduce("MEAN", gradients, axis=None)
                  print(f"{task}: own mean {tf.reduce_mean(own):.1f}, mean of all {guess:.1f}")
    Worker: *replica
