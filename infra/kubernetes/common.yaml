# Holds the settings that the three Deployments share.
apiVersion: apps/v1
kind: Deployment
metadata: {name: each}
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7400"}
    spec:
      # Keep this 15 s above the longest timeout of a tool that writes.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: handrail}
          matchLabelKeys: [app.kubernetes.io/component]
      containers:
        - name: handrail
          image: handrail
          ports: [{name: http, containerPort: 7400}]
          envFrom: [{secretRef: {name: handrail}}]
          # A new pod must reach both Redis and RabbitMQ. After that, readiness needs only Redis, as
          # the HTTP API does. Liveness needs neither, because restarting a pod cannot fix a server.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: "/readyz?only=redis", port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: project, mountPath: /project, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: project, configMap: {name: handrail-project}}
        - {name: tmp, emptyDir: {}}
