# The mesh of configs/containers.yaml on KubeRay: the trainer and its policy each get a worker with one GPU.
# docs/kubernetes.md says how to build the image and what to change.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollmesh
spec:
  # Every pod mounts it, so add a storageClassName that allows that.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollmesh
spec:
  # Two shells read this, so it has no quotes.
  entrypoint: >-
    ng_train +config_paths=configs/containers.yaml +launcher=ray +output_dir=results/first
    +cluster.n_nodes=2 +cluster.n_gpus_per_node=1
    +cluster.component_placement.trainer=0 +cluster.component_placement.policy_model=1
  # After a failure, the same command resumes on a new cluster.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    # That of the image. KubeRay chooses its probes by it.
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      # Without CPUs the head gets no server, only the command.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          automountServiceAccountToken: false
          containers:
            - name: ray-head
              image: &image registry.example.com/rollmesh:full
              workingDir: /work
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              env: &variables
                - {name: HF_HOME, value: /work/models}
              # The command hands each server the keys that it needs.
              envFrom:
                - secretRef: {name: rollmesh-keys, optional: true}
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts: &mounts
                - {name: work, mountPath: /work}
          volumes: &volumes
            - name: work
              persistentVolumeClaim: {claimName: rollmesh}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        template:
          spec:
            securityContext: *user
            automountServiceAccountToken: false
            containers:
              - name: ray-worker
                image: *image
                workingDir: /work
                securityContext: *unprivileged
                env: *variables
                # KubeRay mounts a /dev/shm that may take all of this memory.
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
                volumeMounts: *mounts
            volumes: *volumes
