# Two TensorFlow workers fit the line y = 3x + 2, though each sees only one point of it.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: line
spec:
  successPolicy: AllWorkers
  tfReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: Never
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

                  # Reads TF_CONFIG, and waits for the other worker.
                  strategy = tf.distribute.MultiWorkerMirroredStrategy()
                  x = strategy.cluster_resolver.task_id * 2.0 - 1
                  with strategy.scope():
                      # Each step applies the mean of the workers' updates.
                      line = tf.Variable([0.0, 0.0], aggregation=tf.VariableAggregation.MEAN)


                  def step() -> None:
                      with tf.GradientTape() as tape:
                          loss = tf.square(line[0] * x + line[1] - (3 * x + 2))
                      line.assign_sub(0.1 * tape.gradient(loss, line))


                  train = tf.function(lambda: strategy.run(step))
                  for _ in range(60):
                      train()
                  slope, intercept = line.numpy()
                  print(f"y = {slope:.2f}x + {intercept:.2f}")
