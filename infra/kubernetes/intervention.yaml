apiVersion: apps/v1
kind: Deployment
metadata: {name: intervention}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: intervention}
  template:
    metadata:
      labels: {app.kubernetes.io/component: intervention}
    spec:
      containers:
        - name: handrail
          args: [intervention, --host, 0.0.0.0, --port, "7400"]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          lifecycle:  # Requests go on arriving until the Service has dropped the pod.
            preStop: {sleep: {seconds: 5}}
---
apiVersion: v1
kind: Service
metadata: {name: intervention}
spec:
  selector: {app.kubernetes.io/component: intervention}
  ports: [{name: http, port: 7401, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: intervention}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: intervention}
