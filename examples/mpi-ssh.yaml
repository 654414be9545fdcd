# Open MPI logs in to two workers over SSH, as an ordinary user, and four ranks work out pi together.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: pi-ssh
spec:
  slotsPerWorker: 2
  # Each pod finds the job's key here. The default is root's directory.
  sshAuthMountPath: /home/mpiuser/.ssh
  runPolicy:
    # The workers wait for logins until they are deleted.
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      template:
        spec:
          securityContext: &mpiuser {runAsUser: 1000, runAsNonRoot: true}
          containers:
            - name: launcher
              image: &image mpioperator/mpi-pi:openmpi
              command: [mpirun, --bind-to, none, /home/mpiuser/pi]
    Worker:
      replicas: 2
      template:
        spec:
          securityContext: *mpiuser
          containers:
            - name: worker
              image: *image
              command: [/usr/sbin/sshd, -D, -e, -f, /home/mpiuser/.sshd_config]
              # The launcher starts once every worker is ready.
              readinessProbe:
                tcpSocket: {port: 2222}
                periodSeconds: 2
