# The rights that each service uses. The chart grants them, `slipway doctor` checks them, and
# docs/rights.md says why each is needed.
#
# `cluster` rules hold everywhere, `served` ones in the namespaces that Slipway serves, `invited`
# ones in those that bind the ClusterRole ACCOUNT-secrets, `building` ones where build pods run, and
# `home` ones in its own.
# `KINDS` stands for each training kind that is on, within `group` if there is one, and `KINDS/status`
# likewise. A rule with `when` is granted only while that kind, group or feature is on;
# `launchers` is Kubeflow's MPIJob.
admission:
  cluster:
    - &namespaces {group: "", resources: [namespaces], verbs: [get, list, watch]}
    - &queues {group: slipway.dev, resources: [queues], verbs: [list, watch]}
    - {group: slipway.dev, resources: [queues/status], verbs: [update]}
    - &crds {group: apiextensions.k8s.io, resources: [customresourcedefinitions], verbs: [list, watch], when: running}
    - &rivals {group: apps, resources: [deployments], verbs: [list, watch], when: rivals}
    - &rivals-rights {group: authorization.k8s.io, resources: [subjectaccessreviews], verbs: [create], when: rivals}
    - {group: apiextensions.k8s.io, resources: [customresourcedefinitions], names: [workloads.slipway.dev], verbs: [get], when: running}
    - {group: scheduling.k8s.io, resources: [priorityclasses], verbs: [list, watch], when: running}
    - {group: node.k8s.io, resources: [runtimeclasses], verbs: [list, watch], when: running}
    - {group: resource.k8s.io, resources: [deviceclasses], verbs: [list, watch]}
    - {group: "", resources: [nodes], verbs: [list, watch]}
    - {group: "", resources: [nodes], verbs: [patch], when: running}
    - {group: trainer.kubeflow.org, resources: [clustertrainingruntimes], verbs: [get], when: TrainJob}
    - {group: authentication.k8s.io, resources: [tokenreviews], verbs: [create], when: progress}
  served:
    - {group: resource.k8s.io, resources: [resourceclaims, resourceclaimtemplates], verbs: [list, watch]}
    - {group: trainer.kubeflow.org, resources: [trainingruntimes], verbs: [get], when: TrainJob}
    - {group: kubeflow.org, resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs], verbs: [get, list]}
    - {group: trainer.kubeflow.org, resources: [trainjobs], verbs: [get, list]}
    - {group: training.kubedl.io, resources: [elasticdljobs, marsjobs, mpijobs, pytorchjobs, tfjobs, xdljobs, xgboostjobs], verbs: [get, list]}
    - {group: ray.io, resources: [rayjobs, rayservices, rayclusters], verbs: [get, list]}
    - {group: resources.yatai.ai, resources: [bentorequests], verbs: [get, list]}
    - {group: "", resources: [pods], verbs: [list, watch]}
    - {group: slipway.dev, resources: [workloads], verbs: [get, list, watch, create, update, patch, delete]}
    - {group: "", resources: [pods], verbs: [get, patch, delete]}
    - {group: batch, resources: [jobs], verbs: [get, list, watch, patch]}
    - {group: jobset.x-k8s.io, resources: [jobsets], verbs: [get, list, watch, patch]}
    - {group: "", resources: [limitranges], verbs: [list, watch], when: running}
    - {group: "", resources: [replicationcontrollers], verbs: [get]}
    - {group: apps, resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get]}
    - {group: batch, resources: [cronjobs], verbs: [get]}
    - {group: kubeflow.org, resources: [notebooks], verbs: [get]}
    - {group: leaderworkerset.x-k8s.io, resources: [leaderworkersets], verbs: [get]}
    - {group: trainer.kubeflow.org, resources: [trainjobs/status], verbs: [patch], when: progress}
    - &events {group: events.k8s.io, resources: [events], verbs: [create, patch]}
  building:
    - {group: "", resources: [pods], verbs: [list, watch]}
  home:
    - &lease {group: coordination.k8s.io, resources: [leases], verbs: [get, list, watch, create, update]}
    - {group: "", resources: [pods], verbs: [list, create, delete, deletecollection], when: placeholders}
    - {group: "", resources: [pods/status], verbs: [patch], when: placeholders}
    - {group: "", resources: [configmaps], verbs: [get], when: placeholders}

training:
  cluster:
    - *namespaces
    - *crds
    - *rivals
    - *rivals-rights
    - *queues
    - {group: scheduling.k8s.io, resources: [priorityclasses], verbs: [list, watch]}
    - {group: node.k8s.io, resources: [runtimeclasses], verbs: [list, watch]}
    - {group: resource.k8s.io, resources: [deviceclasses], verbs: [list, watch]}
    - {group: "", resources: [nodes], verbs: [list, watch]}
    - {group: coordination.k8s.io, resources: [leases], verbs: [get]}
    - {group: trainer.kubeflow.org, resources: [clustertrainingruntimes], verbs: [get, list, watch, create], when: TrainJob}
  served:
    - {resources: [KINDS], verbs: [get, list, watch, patch, delete]}
    - {group: training.kubedl.io, resources: [KINDS], verbs: [create]}
    - {resources: [KINDS/status], verbs: [update, patch]}
    - {resources: [KINDS/finalizers], verbs: [update]}
    - {group: "", resources: [pods, services], verbs: [get, list, watch, create, patch, delete]}
    - {group: "", resources: [resourcequotas, limitranges], verbs: [list, watch]}
    - {group: resource.k8s.io, resources: [resourceclaims, resourceclaimtemplates], verbs: [list, watch]}
    - &kubeflow-work {group: kubeflow.org, resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs], verbs: &read [get, list, watch], when: running}
    - &trainer-work {group: trainer.kubeflow.org, resources: [trainjobs], verbs: *read, when: running}
    - &kubedl-work {group: training.kubedl.io, resources: [elasticdljobs, marsjobs, mpijobs, pytorchjobs, tfjobs, xdljobs, xgboostjobs], verbs: *read, when: running}
    - &ray-work {group: ray.io, resources: [rayjobs], verbs: *read, when: running}
    - &builds {group: resources.yatai.ai, resources: [bentorequests], verbs: *read, when: running}
    - &batch-work {group: batch, resources: [jobs], verbs: *read, when: running}
    - {group: "", resources: [pods/log], verbs: [get], when: running}
    - {group: "", resources: [pods/attach], verbs: [create, get], when: running}
    - {group: "", resources: [configmaps], verbs: [get, patch], when: running}
    - *events
    - &warnings {group: "", resources: [events], verbs: [list]}
    - {group: scheduling.volcano.sh, resources: [podgroups], verbs: &own [get, list, watch, create, patch, delete], when: gangs}
    - {group: scheduling.x-k8s.io, resources: [podgroups], verbs: *own, when: gangs}
    - {group: scheduling.sigs.k8s.io, resources: [podgroups], verbs: *own, when: gangs}
    - {group: autoscaling, resources: [horizontalpodautoscalers], verbs: *own, when: PyTorchJob}
    - {group: "", resources: [configmaps], verbs: *own, when: MPIJob}
    - {group: "", resources: [serviceaccounts], verbs: *own, when: launchers}
    - {group: rbac.authorization.k8s.io, resources: [roles, rolebindings], verbs: *own, when: launchers}
    - {group: "", resources: [pods/exec], verbs: [create, get], when: launchers}
    - {group: "", resources: [secrets], verbs: [create], when: launchers}
    - {group: batch, resources: [jobs], verbs: [get, delete], when: launchers}
    - {group: trainer.kubeflow.org, resources: [trainingruntimes], verbs: [get, list, watch], when: TrainJob}
    - {group: "", resources: [configmaps, persistentvolumeclaims], verbs: *own, when: TrainJob}
    - {group: "", resources: [secrets, events], verbs: [create], when: TrainJob}
    - {group: jobset.x-k8s.io, resources: [jobsets], verbs: [get, delete], when: TrainJob}
    - {group: scheduling.volcano.sh, resources: [podgroups], verbs: *own, when: TrainJob}
    - {group: scheduling.x-k8s.io, resources: [podgroups], verbs: *own, when: TrainJob}
    - {group: networking.k8s.io, resources: [ingresses], verbs: *own, when: kubedl}
    - {group: model.kubedl.io, resources: [modelversions], verbs: [get, create], when: kubedl}
    - {group: cache.kubedl.io, resources: [cachebackends], verbs: [get, create], when: kubedl}
  home: &leases
    - *lease

ray:
  cluster:
    - *namespaces
    - *crds
    - *rivals
    - *rivals-rights
    - {group: slipway.dev, resources: [queues], verbs: [list, watch], when: running}
    - {group: scheduling.k8s.io, resources: [priorityclasses], verbs: [list, watch], when: running}
    - {group: node.k8s.io, resources: [runtimeclasses], verbs: [list, watch], when: running}
    - {group: resource.k8s.io, resources: [deviceclasses], verbs: [list, watch], when: running}
    - {group: coordination.k8s.io, resources: [leases], verbs: [get], when: running}
  served:
    - {group: ray.io, resources: [rayservices], verbs: [get, list, watch, patch]}
    - {group: ray.io, resources: [rayclusters], verbs: *own}
    - {group: ray.io, resources: [rayjobs], verbs: [get, list, watch, patch, delete]}
    - {group: ray.io, resources: [rayservices/status, rayclusters/status, rayjobs/status], verbs: [update, patch]}
    - {group: ray.io, resources: [rayservices/finalizers, rayclusters/finalizers, rayjobs/finalizers], verbs: [update]}
    - {group: "", resources: [pods, services, serviceaccounts], verbs: *own, when: running}
    - {group: rbac.authorization.k8s.io, resources: [roles, rolebindings], verbs: *own, when: running}
    - {group: networking.k8s.io, resources: [ingresses], verbs: *own, when: running}
    - {group: "", resources: [limitranges], verbs: [list, watch], when: running}
    - {group: resource.k8s.io, resources: [resourceclaims, resourceclaimtemplates], verbs: [list, watch], when: running}
    - *kubeflow-work
    - *trainer-work
    - *kubedl-work
    - *builds
    - *batch-work
    - {group: "", resources: [pods/proxy], verbs: [get, create, update], when: proxy}
    - {group: "", resources: [pods/resize], verbs: [patch]}
    - *events
    - *warnings
  invited:
    - {group: "", resources: [secrets], verbs: [get, create], when: running}
  home: *leases

builder:
  cluster:
    - *namespaces
    - *crds
    - *rivals
    - *rivals-rights
    - *queues
    - {group: scheduling.k8s.io, resources: [priorityclasses], verbs: [list, watch]}
    - {group: node.k8s.io, resources: [runtimeclasses], verbs: [list, watch]}
    - {group: resource.k8s.io, resources: [deviceclasses], verbs: [list, watch]}
  served:
    - {group: "", resources: [limitranges], verbs: [list, watch]}
    - {group: resource.k8s.io, resources: [resourceclaims, resourceclaimtemplates], verbs: [list, watch]}
    - {group: resources.yatai.ai, resources: [bentorequests], verbs: [get, list, watch]}
    - {group: resources.yatai.ai, resources: [bentoes], verbs: [get, list, watch, create, patch]}
    - {group: resources.yatai.ai, resources: [bentorequests/status], verbs: [update, patch]}
    - {group: resources.yatai.ai, resources: [bentoes/status], verbs: [update]}
    - *kubeflow-work
    - *trainer-work
    - *kubedl-work
    - *ray-work
    - *batch-work
    - {group: "", resources: [configmaps], verbs: [get]}
    - {group: "", resources: [secrets], names: [yatai-regcred], verbs: [get]}
    - &own-services {group: "", resources: [services], verbs: [get, list]}
    - &own-endpoints {group: discovery.k8s.io, resources: [endpointslices], verbs: [list]}
    - *events
  building:
    - {group: "", resources: [pods], verbs: [get, list, watch, create, delete]}
    - {group: "", resources: [pods/exec], verbs: [create, get]}
    - {group: "", resources: [pods/log], verbs: [get]}
    - {group: "", resources: [serviceaccounts, events], verbs: [list]}
  invited: &read-secrets
    - {group: "", resources: [secrets], verbs: [get]}
  home:
    - *lease
    - {group: "", resources: [configmaps], names: [yatai-image-builder-config], verbs: [get]}
    - {group: "", resources: [secrets], names: [yatai-image-builder-build-args], verbs: [get]}

notifier:
  cluster:
    - {group: "", resources: [namespaces], verbs: [get]}
  served:
    - {group: slipway.dev, resources: [notifications], verbs: [list, watch]}
    - {group: slipway.dev, resources: [notifications/status], verbs: [patch]}
    - *own-services
    - *own-endpoints
  invited: *read-secrets
  home: *leases

status: {}

server:
  cluster:
    - {group: authentication.k8s.io, resources: [tokenreviews], verbs: [create]}
    - {group: authorization.k8s.io, resources: [subjectaccessreviews], verbs: [create]}
    - {group: "", resources: [namespaces], verbs: [get]}
  served:
    - {group: ray.io, resources: [rayservices], verbs: [list, watch]}
    - {group: "", resources: [configmaps, events], verbs: [list, watch]}
  building:
    - {group: "", resources: [pods], verbs: [list], when: buildNamespace}
    - {group: "", resources: [pods/log], verbs: [get], when: buildNamespace}
