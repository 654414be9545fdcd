# Two JAX processes add up the numbers from 1 to 200, each holding half of them.
apiVersion: kubeflow.org/v1
kind: JAXJob
metadata:
  name: sum
spec:
  jaxReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: jax
              image: ghcr.io/nvidia/jax:jax
              env:
                - name: JAX_PLATFORMS
                  value: cpu
              command:
                - python
                - -c
                - | # python
                  import os

                  import jax

                  env = os.environ
                  jax.distributed.initialize(
                      coordinator_address=f"{env['COORDINATOR_ADDRESS']}:{env['COORDINATOR_PORT']}",
                      num_processes=int(env["NUM_PROCESSES"]),
                      process_id=int(env["PROCESS_ID"]),
                      cluster_detection_method="deactivate",
                  )
                  index, count = jax.process_index(), jax.process_count()

                  own = jax.numpy.arange(1, 101) + 100 * index
                  add_up = jax.pmap(lambda part: jax.lax.psum(part.sum(), "all"), axis_name="all")
                  total = add_up(own[None]).addressable_data(0).item()
                  print(f"process {index} of {count}: own sum {own.sum()}, total {total}")
                  jax.distributed.shutdown()
