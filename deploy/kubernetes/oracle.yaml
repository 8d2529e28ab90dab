# Oracle servers. Clients in the namespace use --on grpcs://oracle:50051, and reach every replica.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: oracle
spec:
  replicas: 3
  selector:
    matchLabels: {app: lpigd-oracle}
  template:
    metadata:
      labels: {app: lpigd-oracle}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600  # SIGTERM lets running calls finish
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: oracle
          image: lpigd-job:0.3.0
          args: [serve, /job/job.toml, --listen, "0.0.0.0:50051", --health-listen, "0.0.0.0:50052",
                 --tls-cert, /run/secrets/tls/tls.crt, --tls-key, /run/secrets/tls/tls.key]
          env:
            - {name: HOME, value: /tmp}
            - name: LPIGD_TOKEN
              valueFrom:
                secretKeyRef: {name: oracle-token, key: token}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
          # The kubelet's gRPC probes cannot speak TLS, hence the second port.
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50052}
            periodSeconds: 20
            timeoutSeconds: 10
          # The server starts one worker for each CPU of its limit.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: oracle-tls, defaultMode: 288}  # 0440
        - name: scratch
          emptyDir: {sizeLimit: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: oracle
spec:
  # Headless: the name resolves to every ready replica, and the client connects to each.
  clusterIP: None
  selector: {app: lpigd-oracle}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
