apiVersion: apps/v1
kind: Deployment
metadata: {name: intake}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: intake}
  template:
    metadata:
      labels: {app.kubernetes.io/component: intake}
    spec:
      containers:
        - name: handrail
          args: [intake, --host, 0.0.0.0, --port, "7400"]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          lifecycle:  # Requests go on arriving until the Service has dropped the pod.
            preStop: {sleep: {seconds: 5}}
---
apiVersion: v1
kind: Service
metadata: {name: intake}
spec:
  selector: {app.kubernetes.io/component: intake}
  ports: [{name: http, port: 7400, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: intake}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: intake}
