# Two PaddlePaddle workers fit the line y = 3x + 2, though each sees only one point of it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: paddle-line
data:
  train.py: | # python
    import paddle
    import paddle.distributed as dist

    dist.init_parallel_env()
    x = paddle.to_tensor([[dist.get_rank() * 2.0 - 1]])

    line = paddle.nn.Linear(1, 1)
    model = paddle.DataParallel(line)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for _ in range(60):
        paddle.nn.functional.mse_loss(model(x), 3 * x + 2).backward()
        optimizer.step()
        optimizer.clear_grad()

    print(f"y = {line.weight.item():.2f}x + {line.bias.item():.2f}")
---
apiVersion: kubeflow.org/v1
kind: PaddleJob
metadata:
  name: line
spec:
  paddleReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: paddle
              image: paddlepaddle/paddle:3.3.1
              # The launcher reads PADDLE_MASTER, PADDLE_NNODES and PADDLE_JOB_ID.
              command: [python, -m, paddle.distributed.launch, /scripts/train.py]
              env:
                - {name: PADDLE_DISTRI_BACKEND, value: gloo}
              volumeMounts:
                - {name: scripts, mountPath: /scripts}
          volumes:
            - {name: scripts, configMap: {name: paddle-line}}
