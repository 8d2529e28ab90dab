# One fit on a Ray cluster of its own. It needs the KubeRay operator, 1.6 or later.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lpigd-out
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lpigd-fit
spec:
  jobId: lpigd-fit
  # The cluster grows until it holds --workers.
  entrypoint: rayjob-entrypoint lpigd-fit fit /job/job.toml --on ray --workers 64 --out /out/fit
  backoffLimit: 3  # each retry has a new cluster, and resumes from the journal on the volume
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # the operator makes a fresh token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 300  # the first workers must still be there when the fit has read its data
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the coordinator runs here, and no calls
      template:
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: &image lpigd-job:0.3.0
              # As in lpigd_dist/workers/ray_node.py: a lost node is noticed in seconds, not in a minute.
              env:
                - {name: RAY_health_check_period_ms, value: "500"}
                - {name: RAY_health_check_timeout_ms, value: "2000"}
                - {name: RAY_health_check_failure_threshold, value: "3"}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
              securityContext: *container-security
              volumeMounts:
                - {name: out, mountPath: /out}
          volumes:
            - name: out
              persistentVolumeClaim: {claimName: lpigd-out}
    workerGroupSpecs:
      - groupName: workers
        replicas: 4
        minReplicas: 0
        maxReplicas: 64
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod-security
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "8", memory: 8Gi}
                  limits: {cpu: "8", memory: 8Gi}
                securityContext: *container-security
  # The operator's own submitter has no security context, so a restricted namespace rejects it.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: *pod-security
      containers:
        - name: submitter
          image: *image
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext: *container-security
