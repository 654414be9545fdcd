# What each service may not do, though rights.yaml would let it. Each entry becomes a
# ValidatingAdmissionPolicy for that service's account alone.
admission:
  pods:
    match: {apiGroups: [""], resources: [pods], operations: [CREATE]}
    validations:
      - expression: object.spec.schedulerName == 'slipway-placeholder' && object.spec.?nodeName.orValue('') == ''
        message: admission creates only placeholders, which never get a node
  pod-status:
    match: {apiGroups: [""], resources: [pods/status], operations: [UPDATE]}
    validations:
      - expression: oldObject.spec.schedulerName == 'slipway-placeholder'
        message: admission writes the status of no pod but a placeholder
  nodes:
    match: {apiGroups: [""], resources: [nodes], operations: [UPDATE]}
    validations:
      - expression: >-
          [[dyn(object.spec), dyn(oldObject.spec)]].all(it,
          it.all(one, one.all(key, key == 'taints' || it[0][?key] == it[1][?key]))) &&
          object.spec.?taints.orValue([]).filter(it, it.key != 'slipway.dev/bad-hardware') ==
          oldObject.spec.?taints.orValue([]).filter(it, it.key != 'slipway.dev/bad-hardware') &&
          object.spec.?taints.orValue([]).all(it, it.key != 'slipway.dev/bad-hardware' || it.effect == 'NoSchedule')
        message: admission changes nothing in a node's spec but its own NoSchedule taint
      - expression: >-
          object.metadata.?labels == oldObject.metadata.?labels &&
          object.metadata.?finalizers == oldObject.metadata.?finalizers &&
          object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
          [[object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]].all(it,
          it.all(one, one.all(key, it[0][?key] == it[1][?key] ||
          key in ['slipway.dev/bad-hardware-until', 'slipway.dev/hardware-cleared-at'])))
        message: admission changes nothing in a node's metadata but its own annotations

builder:
  exec:
    match: &exec {apiGroups: [""], resources: [pods/exec], operations: [CONNECT]}
    validations:
      # The pod itself is not part of this request, so its name is all there is to go by.
      - expression: request.name.startsWith('yatai-bento-image-builder-') && object.container == 'builder'
        message: the builder runs commands only in build pods

training:
  exec:
    match: *exec
    validations:
      - expression: "false"
        message: training holds this right only to grant it to MPI launchers
  attach:
    match: {apiGroups: [""], resources: [pods/attach], operations: [CONNECT]}
    validations:
      - expression: "!object.?stdin.orValue(false)"
        message: training only listens to a container's output
  secrets:
    match: {apiGroups: [""], resources: [secrets], operations: [CREATE]}
    validations:
      - expression: >-
          object.type == 'kubernetes.io/ssh-auth' &&
          (request.name.endsWith('-ssh') || request.name.endsWith('-mpi-ssh-auth'))
        message: training creates only the SSH keys of MPI jobs
  jobs:
    match:
      apiGroups: [kubeflow.org, trainer.kubeflow.org, training.kubedl.io]
      apiVersions: ["*"]
      resources: ["*"]
      operations: [UPDATE]
    validations:
      - expression: >-
          [[object.spec, oldObject.spec], [object.spec.?runPolicy.orValue({}), oldObject.spec.?runPolicy.orValue({})]].all(it,
          size(it[0]) == size(it[1]) && it[0].all(key, key in it[1] &&
          (key == 'runPolicy' || it[0][key] == it[1][key] || key == 'suspend' && it[0][key] == false)))
        message: training changes nothing in a job's spec but to lift its suspension
      - expression: >-
          object.metadata.?labels == oldObject.metadata.?labels &&
          object.metadata.?finalizers == oldObject.metadata.?finalizers &&
          object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
          [[object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]].all(it,
          it.all(one, one.all(key, key == 'slipway.dev/resume-when-queued' || it[0][?key] == it[1][?key])))
        message: training changes nothing in a job's metadata but its own annotation
      - expression: "'kueue.x-k8s.io/queue-name' in oldObject.metadata.?labels.orValue({})"
        message: training changes only jobs that have Kueue's queue label
  launchers:
    match: {apiGroups: [batch], resources: [jobs], operations: [DELETE]}
    validations:
      - expression: has(oldObject.metadata.ownerReferences) && oldObject.metadata.ownerReferences.exists(it, it.kind == 'MPIJob')
        message: training deletes only the launchers that the MPI Operator made
  roles:
    match:
      apiGroups: [rbac.authorization.k8s.io]
      resources: [roles]
      operations: [CREATE, UPDATE, DELETE]
    validations:
      - &of-a-launcher
        expression: request.name.endsWith('-launcher')
        message: training writes only the roles of MPI launchers, and their bindings
      # Rules that stay as they are may be those of the operator that ran the job before.
      - expression: >-
          object == null || (oldObject != null && object.rules == oldObject.rules) ||
          object.rules.all(rule, rule.apiGroups == [''] && (
          rule.resources == ['pods'] && rule.verbs.all(verb, verb in ['get', 'list', 'watch']) ||
          rule.resources == ['pods/exec'] && has(rule.resourceNames) && rule.resourceNames.all(pod,
          pod.startsWith(request.name.substring(0, size(request.name) - size('launcher')) + 'worker-'))))
        message: a launcher may only read pods, and run commands in its own job's workers
  bindings:
    match:
      apiGroups: [rbac.authorization.k8s.io]
      resources: [rolebindings]
      operations: [CREATE, UPDATE, DELETE]
    validations:
      - *of-a-launcher
      - expression: >-
          object == null || object.roleRef.kind == 'Role' && object.roleRef.name == request.name &&
          object.subjects.all(it, it.kind == 'ServiceAccount' && it.namespace == request.namespace)
        message: a launcher's binding gives the Role of its own name to an account of its own namespace
