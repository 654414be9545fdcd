# The ClusterRoles for users, which the chart and the sandbox both install as `slipway-KEY`.
# No role here may write a status, a Workload or a Queue, which is how a job would skip its queue.
view:
  partOf: [view, edit, admin]
  verbs: [get, list, watch]
  resources:
    kubeflow.org: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs,
      jaxjobs/status, mpijobs/status, paddlejobs/status, pytorchjobs/status, tfjobs/status, xgboostjobs/status]
    trainer.kubeflow.org: [trainjobs, trainjobs/status, trainingruntimes, clustertrainingruntimes]
    training.kubedl.io: &kubedl [elasticdljobs, marsjobs, mpijobs, pytorchjobs, tfjobs, xdljobs, xgboostjobs]
    ray.io: &ray [rayclusters, rayjobs, rayservices]
    resources.yatai.ai: &yatai [bentoes, bentorequests]
    # A Notification may hold its key, and `view` shows no secrets.
    slipway.dev: [queues, workloads]

edit:
  partOf: [edit, admin]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  resources:
    kubeflow.org: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs,
      jaxjobs/scale, mpijobs/scale, paddlejobs/scale, pytorchjobs/scale, tfjobs/scale, xgboostjobs/scale]
    trainer.kubeflow.org: [trainjobs, trainingruntimes]
    training.kubedl.io: *kubedl
    ray.io: *ray
    resources.yatai.ai: *yatai
    slipway.dev: [notifications]

# Kubeflow's SDK reads a job's runtime, and no binding in a namespace reaches one of the cluster's.
runtimes:
  partOf: []
  verbs: [get, list, watch]
  resources:
    trainer.kubeflow.org: [clustertrainingruntimes]

# For those who may erase jobs from history.
erase:
  partOf: []
  verbs: [delete]
  resources:
    slipway.dev: [history]
